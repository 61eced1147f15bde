"""Makes the replicas of all of a model's pools behave as one dependable engine."""
