"""Prints the median and the worst result of a benchmark's runs."""

from statistics import median

# For these figures a higher value is the worse one.
LOWER_IS_BETTER = (
    *("error", "p99_ms", "seconds", "cost", "back_after_s", "worst_5_s", "worst_10_s"),
    *("unmanaged_error", "migrated_error", "limit_error", "caps", "failed"),
)


def summarise(figures, path):
    """`figures` has each run's value, by case, disk, mode and the figure's name."""
    rows = []
    for (case, disk, mode, name), values in sorted(figures.items()):
        worst = (max if name in LOWER_IS_BETTER else min)(values)
        rows.append(f"{case}, {disk}, {mode}, {name}: {median(values):.1f}, worst {worst:.1f}")
    print("The median and the worst run:", *rows, sep="\n")
    path.write_text("\n".join(rows) + "\n")
