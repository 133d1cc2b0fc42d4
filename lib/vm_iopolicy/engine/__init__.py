"""Works out what a policy requires of the host, and applies that. It knows no hypervisor."""
