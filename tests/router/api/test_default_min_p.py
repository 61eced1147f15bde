"""A model's default `min_p` where no pool offers it, as on vLLM under speculation."""

import json

import pytest

from cluster.protocol.engine import Capability
from tests.models import small_folder
from tests.router.api.conftest import small_tokenizer
from tests.scripted import ScriptedEngine


@pytest.mark.parametrize("lacking", [set(), {Capability.MIN_P, Capability.LOGIT_BIAS}])
async def test_only_what_the_client_asks_for_is_refused(serve, tmp_path, lacking):
    folder = tmp_path / "model"
    folder.mkdir()
    for file in small_folder().iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    (folder / "generation_config.json").write_text(json.dumps({"min_p": 0.05}))
    offered = frozenset(Capability) - lacking
    engine = ScriptedEngine(vocabulary=small_tokenizer().fingerprint, capabilities=offered)
    server = await serve(engine=engine, source=str(folder))

    assert (await server.post(max_tokens=1)).status_code == 200
    assert server.request.sampling.min_p == (0 if lacking else 0.05)
    for name, value in ("min_p", 0.1), ("logit_bias", {"5": 1}):
        reply = await server.post(max_tokens=1, **{name: value})
        refused = reply.json().get("error", {}).get("param")
        assert (reply.status_code, refused) == ((400, name) if lacking else (200, None))
