"""Step Functions: moto's interpreter, repaired, and the schedules that start it."""
