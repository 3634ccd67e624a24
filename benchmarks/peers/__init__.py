"""The same work in each framework: `layer`, `training_step` and `streaming_step`, on the values of `workloads`."""
