"""Brings a configuration up, says how it goes, and takes it down again."""

import ipaddress
import json
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cluster.config import Config
from cluster.errors import ConfigError, ModelError, TokenyardError
from deployments import runtime
from deployments.resolution import Resolver, check_gpus


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Launch:
    """Nothing here imports Ray or the Hub's client before their environment is set."""

    def __init__(self, host: str, port: int, address: str | None) -> None:
        self._host, self._port, self._address = host, port, address
        self._said: set[str] = set()

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
        return f"http://[{host}]:{self._port}" if ":" in host else f"http://{host}:{self._port}"

    @contextmanager
    def serving(self, config: Config, *, detach: bool = False) -> Iterator[None]:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with ExitStack() as stack:
            if self._address is None:
                runtime.check_port(self._host, self._port)
            self._check(config)
            if self._address is None:
                folder = stack.enter_context(runtime.private_machine())
                say(f"Starting Ray. Its logs are in {folder}/ray/session_latest/logs")
                runtime.start_embedded()
            else:
                say(f"Joining Ray at {self._address}")
                runtime.join(self._address)
                if _is_loopback(self._host) and runtime.spans_machines():
                    raise ConfigError(
                        f"On {self._host}, routers cannot be reached from the cluster's other "
                        "machines: add --host 0.0.0.0."
                    )
            # Ray installs a handler of its own, which would exit without cleaning up.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            runtime.start_serve(self._host, self._port, embedded=self._address is None)
            if self._address and not detach:
                from deployments.serve.applications import remove

                stack.callback(remove)
            self._apply(config)
            yield

    def show_example(self) -> None:
        model = next(model for model in self._models if model["state"] != "failed")
        ask: dict[str, object]
        if "dialect" in model:
            route, ask = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
        elif model.get("format") == "embeddings":
            route, ask = "embeddings", {"input": "Hello!"}
        else:
            route, ask = "completions", {"prompt": "Once upon a time"}
        body = shlex.quote(json.dumps({"model": model["name"], **ask}))
        key = ' -H "Authorization: Bearer $API_KEY"' if self._config.keys_file else ""
        say(f"\nReady at {self.url}/v1\n\n  curl {self.url}/v1/{route}{key} -d {body}\n")

    def attend(self, reread: Callable[[], Config] | None) -> None:
        """Wait for Ctrl-C, or SIGTERM, which lets open requests finish. SIGHUP rereads the file."""
        from deployments.serve.applications import drain

        received: list[int] = []
        for number in signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda number, _: received.append(number))
        while True:
            if not received:
                time.sleep(0.2)
            elif received.pop() == signal.SIGHUP and reread:
                try:
                    self._apply(self._check(reread()))
                    say("The new configuration is in force")
                except TokenyardError as error:
                    say(f"error: {error}")
            else:
                say("Finishing open requests. Ctrl-C stops at once.")
                return drain()

    def _check(self, config: Config) -> Config:
        from deployments.checking import check_config

        check_config(config)
        if config.keys_file is None and not _is_loopback(self._host):
            say(f"warning: anyone who can reach {self._host} can use the models. Set keys_file.")
        if self._address and not config.responses.in_redis:
            say("warning: each node keeps its own stored responses. Set responses.store to Redis.")
        return config

    def _apply(self, given: Config) -> None:
        from deployments.checking import check_adapters
        from deployments.serve.applications import applied_choices, apply

        embedded = self._address is None
        resolver = Resolver(runtime.hardware(embedded), applied_choices())
        config = resolver.resolve(given)
        check_gpus(config, resolver.hardware)
        check_adapters(config, say)
        self._prepare(config, weights=embedded)
        self._config = config
        apply(config, resolver.choices, resolver.hardware)
        self._await_models()

    def _prepare(self, config: Config, weights: bool) -> None:
        """Download and convert here, where the user sees progress. Replicas find it cached."""
        from router.model import Model
        from worker.loading import ReplicaSpec, prepare_files

        failures = []
        for model in config.models:
            try:
                chosen = Model.load(model).describe_format()
                self._say_once(
                    f"{model.name}: format {chosen['format']} ({chosen['format_reason']})"
                )
                if "dialect" in chosen:
                    reason = chosen["dialect_reason"]
                    self._say_once(f"{model.name}: tool calls as {chosen['dialect']} ({reason})")
                for pool in model.pools:
                    spec = ReplicaSpec.of(model, pool)
                    if weights:
                        prepare_files(spec, say)
                    self._say_once(f"{model.name}: loading on {spec.describe()}")
            except TokenyardError as error:
                failures.append(f"{model.name}: {error}" if len(config.models) > 1 else str(error))
        if len(failures) == len(config.models):
            raise ModelError(" ".join(failures))

    def _await_models(self) -> None:
        from deployments.serve.applications import router_status

        while True:
            models = router_status()["models"]
            pools = [(model, pool) for model in models for pool in model["pools"]]
            for model, pool in pools:
                if pool["note"]:
                    self._say_once(f"{model['name']}: {pool['note']}")
            if not any(_is_settling(pool) for _, pool in pools):
                break
            time.sleep(0.3)
        self._models = models
        if all(model["state"] == "failed" for model in models):
            raise ModelError(" ".join(f"{model['name']}: {model['error']}" for model in models))
        for model, pool in pools:
            name = f"{model['name']} ({pool['name']})"
            if pool["state"] == "failed":
                say(f"error: {name}: {pool['error']}")
            elif pool["state"] == "asleep":
                self._say_once(f"{name}: asleep until its first request")
            else:
                self._say_once(f"{name}: ready, with a context of {pool['context_length']} tokens")

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            say(line)


def _is_settling(pool: dict[str, Any]) -> bool:
    return bool(pool["state"] == "starting" or (pool["state"] == "ready" and pool["updating"]))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
