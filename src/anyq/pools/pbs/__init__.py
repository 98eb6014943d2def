"""The adapter for OpenPBS, PBS Professional and Torque."""
