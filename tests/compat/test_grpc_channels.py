import pytest

from tests.support.clusters import dead_proxy
from tests.support.common import child_environment, python

SCRIPT = """
import os, sys
import tensorflow as tf
from tfdist_rnn._compat.grpc_channels import bypass_http_proxy

before = dict(os.environ)
if sys.argv[1] == "bypass":
    bypass_http_proxy("localhost:1")
assert dict(os.environ) == before
server = tf.distribute.Server.create_local_server()
target = server.target.replace("localhost", "127.0.0.1")  # Under its own name, it is called without gRPC.
with tf.Graph().as_default():
    session = tf.compat.v1.Session(target, config=tf.compat.v1.ConfigProto(operation_timeout_in_ms=5000))
    try:
        print(session.run(tf.constant("reached")).decode(), flush=True)
    except tf.errors.OpError:
        print("unreachable", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(("mode", "outcome"), [("bypass", "reached"), ("stock", "unreachable")])
def test_later_channels_keep_the_options_of_the_first(mode, outcome):
    with dead_proxy() as proxy:
        result = python("-c", SCRIPT, mode, env=child_environment(**proxy))
    assert result.stdout.strip() == outcome, result.stderr
