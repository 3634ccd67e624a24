"""The `restore` command after its flags. TensorFlow is imported only once something needs it."""

import importlib
import json
from pathlib import Path
from typing import NamedTuple

from tfdist_rnn import runtime
from tfdist_rnn.errors import InputError
from tfdist_rnn.interop import outputs, report
from tfdist_rnn.interop.opening import opened
from tfdist_rnn.interop.source import Hints, Source

# Each format's module in `writers`.
WRITERS = {
    "canonical": "canonical",
    "keras": "stock_keras",
    "saved_model": "saved_model",
    "frozen_graph": "repaired",
    "tflite": "tflite",
    "onnx": "onnx_model",
    "torch": "pytorch",
    "tf1": "tf1",
}


class Request(NamedTuple):
    """The flags of the same names document the fields."""

    checkpoint: str
    json: bool
    rnn: str | None
    inputs: str | None
    predictions: str | None
    kernel: str
    signature: str | None
    graph_outputs: str | None
    to: str | None
    output: str | None
    with_state: bool
    overwrite: bool

    @property
    def output_tensors(self) -> list[str]:
        return [name.strip() for name in self.graph_outputs.split(",")] if self.graph_outputs else []


def restore(request: Request, hints: Hints) -> None:
    inspecting = not (request.inputs or request.to)
    with opened(request.checkpoint, hints, glance=inspecting) as source:
        if request.rnn:
            source.select(request.rnn)
        if (request.signature or request.graph_outputs) and (source.graph is None or request.rnn):
            raise InputError("--signature and --graph_outputs are for running or repairing a whole TensorFlow graph.")
        facts = report.as_json(source) if request.json else {}
        predictions, output = _destinations(request, source)
        lines = [report.as_text(source)] if inspecting else []
        if predictions:
            facts["predictions"] = _predict(request, source, predictions)
            lines += [f"wrote {request.predictions}: {name} {shape}" for name, shape in facts["predictions"].items()]
        if output:
            runtime.import_tensorflow()
            is_repair = request.to == "saved_model" and source.graph is not None and not request.rnn
            writer = importlib.import_module(
                f"tfdist_rnn.interop.writers.{'repaired' if is_repair else WRITERS[request.to or '']}"
            )
            with outputs.staged(output) as draft:
                written = writer.write(source, request, draft)
            facts["conversion"] = {"output": str(output), **written._asdict()}
            lines += [f"wrote {output}", *written.lines()]
    print(json.dumps(facts, indent=1) if request.json else "\n".join(lines))


def _destinations(request: Request, source: Source) -> tuple[Path | None, Path | None]:
    sources = [source.path, *([outputs.local_path("--inputs", request.inputs)] if request.inputs else [])]
    predictions = outputs.local_path("--predictions", request.predictions) if request.predictions else None
    output = outputs.local_path("--output", request.output) if request.output else None
    if predictions:
        if predictions.is_dir():
            raise InputError(f"--predictions={predictions} is a directory. Give a file, such as y.npy.")
        outputs.require_free("--predictions", predictions, sources, request.overwrite)
    if output:
        if request.to == "tf1" and output.is_dir():
            output /= "model.ckpt"
        if request.to == "keras" and output.suffix != ".keras":
            raise InputError(
                f"Keras loads a model only from a name that ends in .keras; use --output={output.name}.keras."
            )
        if output == predictions:
            raise InputError("--output and --predictions must be different files.")
        for path in [output, *[step_file(output)] * (request.to == "onnx")]:
            outputs.require_free("--output", path, sources, request.overwrite)
    return predictions, output


def step_file(onnx_file: Path) -> Path:
    """An ONNX file has one graph, so the single-step form lies beside the whole-sequence one."""
    return onnx_file.with_name(f"{onnx_file.name.removesuffix('.onnx')}.step.onnx")


def _predict(request: Request, source: Source, path: Path) -> dict[str, list[int]]:
    runtime.import_tensorflow()
    from tfdist_rnn.interop import running
    from tfdist_rnn.interop.graphs import hazards, session
    from tfdist_rnn.interop.models import assembly

    inputs = outputs.local_path("--inputs", request.inputs or "")
    if source.graph is not None and not request.rnn:
        if source.graph.saved_model is not None or source.graph.variables is None:
            hazards.refuse(hazards.in_signatures(source.graph))
        signature = source.graph.signature(request.signature, request.output_tensors)
        results = session.run(source.graph, signature, running.read_inputs(inputs, running.signature_specs(signature)))
    else:
        model = (assembly.chain(source.select(request.rnn)) if request.rnn else assembly.whole_model(source)).model
        source.say_assumptions()
        assembly.use_kernel(model, request.kernel)
        results = running.run_model(model, running.read_inputs(inputs, running.input_specs(model)))
    with outputs.staged(path) as draft:
        running.write_predictions(draft, results)
    return {name: list(array.shape) for name, array in results.items()}
