# shellcheck shell=bash

# Offer those of the remaining arguments that begin with the first one. This does not use compgen -W,
# which would run any $(...) in a name.
_vm_iopolicy_offer() {
    local typed=$1 word quoted
    shift
    for word; do
        printf -v quoted %q "$word"
        if [[ $word && ($quoted == "$typed"* || $word == "$typed"*) ]]; then
            COMPREPLY+=("$quoted")
        fi
    done
}

_vm_iopolicy_paths() {
    compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(compgen "$1" -- "$2")
}

_vm_iopolicy_domains() {
    local typed=$1 config=$2 file names
    # On a Xen host virsh could start libvirtd, which stops xendomains.
    if [[ -e /proc/xen/capabilities && $(</proc/xen/capabilities) == *control_d* ]]; then
        mapfile -t names < <(timeout 2 xl list 2>/dev/null | awk 'NR > 2 { print $1 }')
    else
        mapfile -t names < <(timeout 2 virsh --readonly --connect qemu:///system list --all --name 2>/dev/null)
    fi
    for file in "$config"/domains.d/*.{yaml,yml,json,YAML,YML,JSON}; do
        if [[ -f $file ]]; then
            file=${file##*/}
            names+=("${file%.*}")
        fi
    done
    _vm_iopolicy_offer "$typed" "${names[@]}"
}

_vm_iopolicy_hosts() {
    if declare -F _known_hosts_real >/dev/null; then
        _known_hosts_real -a -- "$1"
    fi
}

_vm_iopolicy() {
    local typed=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    local config=/etc/vm-iopolicy verb at flags disks groups operands=()
    COMPREPLY=()

    for ((at = 1; at < COMP_CWORD; at++)); do
        case ${COMP_WORDS[at]} in
        --config-dir) config=${COMP_WORDS[++at]} ;;
        --state-dir | --vg | --extent-size | --read-ahead | --thin | --via | --via-secrets | \
            --map | --parallel | --max-downtime | --timeout | \
            --bandwidth | --link-timeout | --group | --user | --for | --reason | \
            --tag | --since | --until | --add | --by) ((++at)) ;;
        -*) ;;
        *) operands+=("${COMP_WORDS[at]}") ;;
        esac
    done
    verb=${operands[0]-}

    case $previous in
    --config-dir | --state-dir) _vm_iopolicy_paths -d "$typed" && return ;;
    --user) _vm_iopolicy_paths -u "$typed" && return ;;
    --group)
        groups=("$config"/groups.d/*.{yaml,yml,json,YAML,YML,JSON})
        for at in "${!groups[@]}"; do
            [[ -f ${groups[at]} ]] || unset 'groups[at]'
        done
        groups=("${groups[@]##*/}")
        _vm_iopolicy_offer "$typed" "${groups[@]%.*}" && return
        ;;
    --by) _vm_iopolicy_offer "$typed" guest group && return ;;
    --via-secrets | --output) _vm_iopolicy_paths -f "$typed" && return ;;
    --seconds | --size | --uuid | --vg | --extent-size | --read-ahead | --thin | --via | \
        --map | --parallel | --max-downtime | --tag | --since | --until | --add | \
        --bandwidth | --link-timeout | --for | --reason | --interval | --rounds | --timeout) return ;;
    esac

    if [[ $typed == -* ]]; then
        case $verb in
        '') flags=(--config-dir --state-dir --version) ;;
        check) flags=(--as --json) ;;
        calibrate) flags=(--seconds --size --online --no-trial --json) ;;
        run) flags=(--group --user) ;;
        service) flags=(--ended) ;;
        revert) flags=(--for-removal --json) ;;
        explain) flags=(--uuid --tag --json) ;;
        apply | doctor | resume) flags=(--json) ;;
        plan) flags=(--all --json) ;;
        status) flags=(--all --summary --check --json) ;;
        import) flags=(--dry-run --json) ;;
        override) flags=(--for --end --list --group --reason --json) ;;
        tag) ((${#operands[@]} < 2)) || flags=(--json) ;;
        history) flags=(--since --until --csv --json) ;;
        capacity) flags=(--add --json) ;;
        pause) flags=(--for --reason --json) ;;
        top) flags=(--by --interval --rounds --once --json) ;;
        metrics) flags=(--output --timeout --json) ;;
        volume)
            case ${operands[1]-} in
            create | adopt) flags=(--vg --extent-size --read-ahead --thin --json) ;;
            list | grow) flags=(--json) ;;
            remove) flags=(--old --yes --json) ;;
            release) flags=(--vg --json) ;;
            *) flags=() ;;
            esac
            ;;
        migrate)
            flags=(--all --resume --abort --dry-run --via --via-secrets --vg --bandwidth --suspend
                --keep-source --link-timeout --peer-lost --json --map --parallel --max-downtime
                --timeout --trim --no-encryption --wipe-source)
            ;;
        peer) flags=(--channel) ;;
        *) flags=() ;;
        esac
        _vm_iopolicy_offer "$typed" --help "${flags[@]}"
        return
    fi

    case $verb in
    '')
        _vm_iopolicy_offer "$typed" check render explain plan apply revert status calibrate \
            top history capacity metrics doctor import tag override pause resume run volume migrate
        ;;
    run) _vm_iopolicy_paths -c "$typed" ;;
    check | render) _vm_iopolicy_paths -f "$typed" ;;
    explain | plan | apply | revert | status | doctor | import | top | history)
        _vm_iopolicy_domains "$typed" "$config"
        ;;
    override) ((${#operands[@]} > 1)) || _vm_iopolicy_domains "$typed" "$config" ;;
    tag)
        case ${#operands[@]} in
        1) _vm_iopolicy_offer "$typed" add remove set list ;;
        2) _vm_iopolicy_domains "$typed" "$config" ;;
        esac
        ;;
    calibrate | capacity)
        if [[ $typed == [./]* ]]; then
            _vm_iopolicy_paths -f "$typed"
        else
            disks=(/sys/block/*)
            _vm_iopolicy_offer "$typed" "${disks[@]##*/}"
        fi
        ;;
    volume)
        case ${#operands[@]} in
        1) _vm_iopolicy_offer "$typed" create list grow remove adopt release ;;
        2) _vm_iopolicy_domains "$typed" "$config" ;;
        esac
        ;;
    migrate)
        case "${#operands[@]} ${COMP_WORDS[*]} " in
        2*' --resume '* | 2*' --abort '*) ;;
        *' --all '* | 2*) _vm_iopolicy_hosts "$typed" ;;
        1*) _vm_iopolicy_domains "$typed" "$config" ;;
        esac
        ;;
    hook)
        case ${#operands[@]} in
        1) _vm_iopolicy_offer "$typed" qemu libxl xen ;;
        2) _vm_iopolicy_domains "$typed" "$config" ;;
        esac
        ;;
    esac
}

complete -F _vm_iopolicy vm-iopolicy
