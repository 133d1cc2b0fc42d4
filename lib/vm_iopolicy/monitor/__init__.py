"""What people and monitoring see of a host. Changes nothing."""
