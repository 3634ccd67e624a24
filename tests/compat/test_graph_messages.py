import numpy as np
import tensorflow as tf

from tfdist_rnn._compat import graph_messages


def test_the_messages_read_what_tensorflow_writes(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(2.0)
    tf.saved_model.save(module, str(tmp_path))
    saved = graph_messages.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    assert list(saved.meta_graphs[0].meta_info_def.tags) == ["serve"]
    objects = tf.train.load_variable(str(tmp_path / "variables/variables"), "_CHECKPOINTABLE_OBJECT_GRAPH")
    assert "weight" in [each.local_name for each in graph_messages.ObjectGraph.FromString(objects).nodes[0].children]


def test_op_definitions_say_what_is_stateful_and_what_is_unknown():
    assert graph_messages.op_definition("WriteFile").is_stateful
    assert [each.name for each in graph_messages.op_definition("CudnnRNN").output_arg][:2] == ["output", "output_h"]
    assert graph_messages.op_definition("NoSuchOp") is None


def test_a_frozen_function_has_no_variables():
    weight = tf.Variable(2.0)
    frozen = graph_messages.freeze_function(tf.function(lambda x: x * weight).get_concrete_function(tf.TensorSpec([])))
    weight.assign(5.0)
    assert np.ravel(frozen(tf.constant(3.0))) == [6.0]
