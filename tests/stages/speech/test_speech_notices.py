"""What a stage says about its speech reaches the clients of /v1/audio/speech."""

import json

from support import clips
from support.server import serving


def test_notices_come_in_a_header_or_in_the_last_event(deploy_file):
    with serving(deploy_file({"kind": "tones"}), entry_points=clips.ENTRY_POINTS) as server:
        body = {"input": "Hello.", "response_format": "pcm"}
        whole = server.http.post("/v1/audio/speech", json=body)
        events = server.http.post("/v1/audio/speech", json=body | {"stream_format": "sse"})
    assert whole.headers["X-Omni-Notices"] == clips.NOTICE.code
    done = json.loads(events.text.split("data: ")[-2])
    assert done["notices"] == [{"code": clips.NOTICE.code, "message": clips.NOTICE.message}]
