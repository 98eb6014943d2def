"""What Grid Engine, PBS and LSF have in common: queues of hosts, and scripts with one-dash directives."""
