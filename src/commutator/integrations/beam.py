"""Provides model handlers for Apache Beam's `RunInference`."""

import logging
import os
import threading
import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from commutator.component.deployment import Deployment
from commutator.protocol.errors import missing_extra

try:
    import openai
    from apache_beam.ml.inference.base import ModelHandler, PredictionResult
except ModuleNotFoundError as error:
    raise ImportError(str(missing_extra("Apache Beam", "beam"))) from error

__all__ = ["ChatModelHandler", "CompletionsModelHandler"]

log = logging.getLogger(__name__)

# A restarted worker has this long to load its model again.
_PATIENCE_S = 900.0
_RETRY_S = 0.5
# An element that was in flight each time may be what ends the server.
_MAX_RESTARTS = 3


class _Server:
    """Holds a machine's one deployment. Other processes reach it through a proxy, which forwards only calls."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._lock = threading.Lock()
        self._deployment = Deployment(*arguments).__enter__()
        self._restarts = 0

    def locate(self) -> tuple[str, str, int]:
        """Restarts the deployment if it is dead, and returns its URL, its model's name and its count of restarts."""
        with self._lock:
            if not self._deployment.alive:
                log.warning("The commutator server has ended, and is started again.")
                self._deployment.__exit__()
                self._deployment.__enter__()
                self._restarts += 1
            return self._deployment.url, self._deployment.model, self._restarts


class _Handler(ModelHandler):  # type: ignore[misc]
    def __init__(
        self, *arguments: str | int | os.PathLike[str], min_batch_size: int = 16, max_batch_size: int = 256
    ) -> None:
        """`arguments` are those of `commutator serve`. All elements of a batch are in flight at once."""
        super().__init__()
        self._arguments = [str(argument) for argument in arguments]
        self._batch_sizes = {"min_batch_size": min(min_batch_size, max_batch_size), "max_batch_size": max_batch_size}

    def load_model(self) -> _Server:
        return _Server(self._arguments)

    def share_model_across_processes(self) -> bool:
        return True

    def batch_elements_kwargs(self) -> Mapping[str, Any]:
        return self._batch_sizes

    def validate_inference_args(self, inference_args: dict[str, Any] | None) -> None:
        """Accepts any arguments, because they are the options of each request and the server checks those."""

    def run_inference(
        self, batch: Sequence[Any], model: _Server, inference_args: dict[str, Any] | None = None
    ) -> Iterable[Any]:
        options = dict(inference_args or {})
        options |= options.pop("extra_body", {})
        if options.get("stream"):
            raise ValueError("A pipeline gets whole answers. Leave `stream` out of `inference_args`.")
        url, name, restarts = model.locate()
        key = os.environ.get("COMMUTATOR_API_KEY", "none")
        # Proxy variables must not apply to loopback.
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=None, http_client=http) as first:

            def answer(element: Any) -> Any:
                client, deadline_s = first, time.monotonic() + _PATIENCE_S
                while True:
                    try:
                        return PredictionResult(element, self._ask(client, name, element, options))
                    except (openai.APIConnectionError, openai.APIStatusError) as error:
                        if getattr(error, "status_code", 503) not in (429, 503) or time.monotonic() > deadline_s:
                            raise
                        time.sleep(_RETRY_S)
                        url, _, restarts_now = model.locate()
                        if restarts_now - restarts > _MAX_RESTARTS:
                            raise
                        client = first.with_options(base_url=url)

            with ThreadPoolExecutor(max(1, len(batch))) as threads:
                return list(threads.map(answer, batch))

    @abstractmethod
    def _ask(self, client: openai.OpenAI, model: str, element: Any, options: dict[str, Any]) -> Any: ...


class CompletionsModelHandler(_Handler):
    """Each element is a prompt. Its result's `inference` is an `openai.types.Completion`."""

    def _ask(self, client: openai.OpenAI, model: str, element: Any, options: dict[str, Any]) -> Any:
        body = {**options, "model": model, "prompt": element}
        return client.post("/completions", body=body, cast_to=openai.types.Completion)


class ChatModelHandler(_Handler):
    """Each element is a list of messages: dicts, or objects with a `role` and a `content`."""

    def _ask(self, client: openai.OpenAI, model: str, element: Any, options: dict[str, Any]) -> Any:
        messages = [one if isinstance(one, dict) else {"role": one.role, "content": one.content} for one in element]
        body = {**options, "model": model, "messages": messages}
        return client.post("/chat/completions", body=body, cast_to=openai.types.chat.ChatCompletion)
