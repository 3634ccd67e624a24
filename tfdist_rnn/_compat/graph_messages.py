"""TensorFlow's messages and op definitions for graph files, which have no public names."""

from tensorflow.core.protobuf import saved_model_pb2, trackable_object_graph_pb2
from tensorflow.python.framework import convert_to_constants, op_def_registry

SavedModel = saved_model_pb2.SavedModel
ObjectGraph = trackable_object_graph_pb2.TrackableObjectGraph
op_definition = op_def_registry.get  # None for an op that this TensorFlow does not have.
freeze_function = convert_to_constants.convert_variables_to_constants_v2
