apply: manual
