"""The direct route: runs Dynamo's graph on fake tensors, and notes the ATen ops that come out."""
