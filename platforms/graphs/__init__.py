"""Recording a step's work and replaying it, on each kind of device."""
