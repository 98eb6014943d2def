"""The reader of PBS and Torque scripts."""
