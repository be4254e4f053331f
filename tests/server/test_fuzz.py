"""schemathesis makes requests from the OpenAPI document. None may get a 500."""

import json
import os
import subprocess
import sys

import pytest

from support.server import serving

EXAMPLES = os.environ.get("OMNI_FUZZ_EXAMPLES", "15")
LIMITS = "--max-n", 2, "--max-steps", 50, "--max-pixels", 64 * 64, "--max-frames", 9
SMALL = {
    "voice-chat": '{"1": {"max_model_len": 96, "default_sampling_params": {"max_tokens": 2}}}',
    "stable_diffusion": '{"0": {"default_sampling_params": {"num_inference_steps": 2}}}',
    "wan": '{"0": {"default_sampling_params": '
    '{"num_inference_steps": 1, "size": "16x16", "num_frames": 1}}}',
}
# Between them, the three servers get every route.
ROUTES = {
    "voice-chat": "--exclude-path-regex=/v1/(images|videos)",
    "stable_diffusion": "--include-path-regex=/v1/(images|chat)",
    "wan": "--include-path-regex=/v1/(images|videos)",
}


@pytest.mark.parametrize("name", SMALL)
def test_no_request_gets_a_server_error(checkpoint, tmp_path, name):
    model = name if name == "voice-chat" else checkpoint(name)
    with serving(model, *LIMITS, "--stage-overrides", SMALL[name]) as server:
        schema = server.http.get("/openapi.json").json()
        # The longest text that may be spoken takes a minute to say, and is sent several times.
        schema["components"]["schemas"]["SpeechRequest"]["properties"]["input"]["maxLength"] = 32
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
        assert " ERROR " not in server.log
        assert server.http.get("/health").is_success
