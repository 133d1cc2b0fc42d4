"""Plan, transaction and journal. Knows no hypervisor."""
