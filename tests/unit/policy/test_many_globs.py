"""The work of matching grows in proportion to the number of globs, whatever they start with."""

import random
import sys

import pytest

from vm_iopolicy.policy.compile import check
from vm_iopolicy.policy.runtime import glob_index, patterns, policy_set
from vm_iopolicy.policy.runtime.domain_id import DomainId

PIECES = ["a", "b", "ab", "1", "-", "*", "*", "?", "[ab]", "[!a]", "[0-9]", "[", "]", "[*]"]
SHAPES = ["*-a{}", "*a{}*", "?x{}*", "[ab]{}*", "*-database-*{}", "t{}-*"]


def random_glob(dice):
    return "".join(dice.choices(PIECES, k=dice.randint(1, 5)))


def random_names(dice, globs):
    names = ["".join(dice.choices("aab1-*?[]", k=dice.randint(0, 6))) for _ in range(100)]
    return [*names, *globs, *map(patterns.sample_name, globs)]


@pytest.mark.parametrize("seed", range(20))
def test_the_index_finds_the_same_globs_as_trying_each_one(seed):
    dice = random.Random(seed)
    globs = [random_glob(dice) for _ in range(60)]
    index = glob_index.GlobIndex(globs)
    for name in random_names(dice, globs):
        assert index.matching(name) == {glob for glob in globs if patterns.matches(glob, name)}


@pytest.mark.parametrize("seed", range(5))
def test_a_domain_gets_the_same_files_before_and_after_the_index_is_built(site, seed):
    dice = random.Random(seed)
    globs = [glob for glob in (random_glob(dice) for _ in range(40)) if patterns.is_glob(glob)]
    for number in range(20):
        site.write(f"domains.d/{number}.yaml", f"match: {dice.sample(globs, 3)}")
    indexed = site.load()
    assert not indexed.problems
    names = random_names(dice, globs)
    for name in names:
        assert indexed.matching(DomainId(name)) == site.load().matching(DomainId(name))
    few = names[:5]
    unused = [
        (path, glob)
        for _, glob, path, _ in indexed.compiled["globs"]
        if glob != "*" and not any(patterns.matches(glob, name) for name in few)
    ]
    assert indexed.unmatched([DomainId(name) for name in few]) == sorted(unused)


def lines_executed(action):
    """Count the lines of the matching code that `action` runs."""
    files = {module.__file__ for module in (glob_index, patterns, policy_set)}
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    def trace_call(frame, event, argument):
        return trace if frame.f_code.co_filename in files else None

    previous = sys.gettrace()
    sys.settrace(trace_call)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("shape", SHAPES)
def test_twice_the_globs_take_twice_the_work(site, shape, monkeypatch):
    # Otherwise this constant cost would hide the growth at these small sizes.
    monkeypatch.setattr("vm_iopolicy.policy.compile.assembly.MAX_OVERLAPS", 0)
    monkeypatch.setattr(policy_set, "SCANS_BEFORE_INDEX", 1)

    def work(count):
        globs = [shape.format(1000 + number) for number in range(count)]
        names = [patterns.sample_name(glob).replace("\0", "z") for glob in globs]
        for start in range(0, count, 20):
            text = f"match: {globs[start : start + 20]}\nio: {{weight: 5}}"
            site.write(f"domains.d/{start}.yaml", text)

        def check_compile_and_resolve():
            assert not check.of_directory(str(site.config), [0]).errors
            policies = site.load()
            assert all(policies.resolve(DomainId(name)) for name in names)
            assert not policies.unmatched([DomainId(name) for name in names])

        return lines_executed(check_compile_and_resolve)

    small = work(60)
    assert work(120) < 2.1 * small
