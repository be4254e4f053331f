"""schemathesis makes requests from the OpenAPI document. None may get a 500."""

import json
import os
import subprocess
import sys

import pytest

from support.embedding_models import tiny_encoder
from support.server import serving

EXAMPLES = os.environ.get("OMNI_FUZZ_EXAMPLES", "15")
LIMITS = "--max-n", 2, "--max-steps", 50, "--max-pixels", 64 * 64, "--max-frames", 9
SMALL = {
    "voice-chat": '{"1": {"max_model_len": 96, "default_sampling_params": {"max_tokens": 2}}}',
    "stable_diffusion": '{"0": {"default_sampling_params": {"num_inference_steps": 2}}}',
    "wan": '{"0": {"default_sampling_params": '
    '{"num_inference_steps": 1, "size": "16x16", "num_frames": 1}}}',
}
# Between them, the three servers get every route but one, which reads as /v1/responses does.
ROUTES = {
    "voice-chat": "--exclude-path-regex=/v1/(images|videos|responses/input_tokens)",
    "stable_diffusion": "--include-path-regex=/v1/(images|chat)",
    "wan": "--include-path-regex=/v1/(images|videos)",
}
TEXT_BODIES = (
    *("ResponseRequest", "CompletionRequest", "EmbeddingsRequest"),
    *("TokenizeRequest", "DetokenizeRequest"),
)
TEXT_PATHS = ("/v1/responses", "/v1/completions", "/v1/embeddings", "/tokenize", "/detokenize")


@pytest.mark.parametrize("name", SMALL)
def test_no_request_gets_a_server_error(checkpoint, tmp_path, name):
    has_text = name == "voice-chat"
    models = [name, tiny_encoder(tmp_path / "encoder")] if has_text else [checkpoint(name)]
    with serving(*models, *LIMITS, "--stage-overrides", SMALL[name]) as server:
        schema = server.http.get("/openapi.json").json()
        # The longest text that may be spoken takes a minute to say, and is sent several times.
        schema["components"]["schemas"]["SpeechRequest"]["properties"]["input"]["maxLength"] = 32
        # A made-up name gets a 404 before any stage sees the request.
        for body in TEXT_BODIES:
            for field in ("model", "previous_response_id"):
                schema["components"]["schemas"][body]["properties"].pop(field, None)
        (tmp_path / "openapi.json").write_text(json.dumps(schema))
        command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json"]
        command += [f"--url={server.url}", ROUTES[name]]
        command += ["--checks=not_a_server_error", "--seed=0", f"--max-examples={EXAMPLES}"]
        command += ["--phases=coverage,fuzzing", "--request-timeout=300"]
        command += ["--suppress-health-check=all", "--generation-database=none"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout[-1500:])
        assert done.returncode == 0, done.stdout + done.stderr
        assert server.log.count(" POST /v1/") > 100
        for path in TEXT_PATHS if has_text else ():
            assert f" POST {path} 200 " in server.log
        assert " ERROR " not in server.log
        assert server.http.get("/health").is_success
