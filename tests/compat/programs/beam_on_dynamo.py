"""Beam's own handler, which starts etcd, `dynamo.frontend` and `dynamo.vllm`."""

import sys

import apache_beam as beam
from apache_beam.ml.inference.base import RunInference
from apache_beam.ml.inference.vllm_inference import VLLMCompletionsModelHandler

options = {"dtype": "float32", "max-model-len": "512", "enforce-eager": None, "kv-cache-memory-bytes": "268435456"}
handler = VLLMCompletionsModelHandler(sys.argv[1], options, use_dynamo=True)
with beam.Pipeline("FnApiRunner") as pipeline:
    (
        pipeline
        | beam.Create(["The capital of France is", "One, two, three,"])
        | RunInference(handler, inference_args={"max_tokens": 4, "temperature": 0})
        | beam.Map(lambda result: print("ANSWER", result.example + result.inference.choices[0].text, flush=True))
    )
