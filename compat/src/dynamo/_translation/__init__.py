"""From Dynamo's flags and variables to commutator's. Internal."""
