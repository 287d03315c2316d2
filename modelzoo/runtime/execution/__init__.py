"""Running the scheduled steps on the device."""
