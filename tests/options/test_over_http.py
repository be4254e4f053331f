"""Another package's stage, in a worker, decides by its declaration what a client may send."""

import json

import pytest
from PIL import Image

from support.families import pictures_in, uri
from support.film import ENTRY_POINTS
from support.server import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    deploy = tmp_path_factory.mktemp("poster") / "deploy.yaml"
    stage = {"stage_id": 0, "kind": "poster", "distributed_executor_backend": "mp"}
    deploy.write_text(json.dumps({"stages": [stage]}))
    with serving("--deploy", deploy, "--max-steps", 5, entry_points=ENTRY_POINTS) as server:
        yield server


def post(server, **options):
    return server.http.post("/v1/images/generations", json={"prompt": "a", **options})


def test_declared_values_and_uploads_arrive_whatever_their_names(server):
    backdrop = uri(Image.new("RGB", (6, 4), "blue"))
    options = {"frame_colour": "red", "coats": 5, "dabs": [1] * 5, "slogans": ["one", "two"]}
    (picture,) = pictures_in(post(server, backdrop=backdrop, **options))
    assert picture.size == (6, 4)
    assert (picture.getpixel((0, 0)), picture.getpixel((1, 1))) == ((255, 0, 0), (0, 0, 255))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stencil": __file__}, "`stencil` cannot be given over HTTP"),
        ({"backdrop": __file__}, "must be an upload"),
        ({"coats": 6}, "--max-steps"),
        ({"coats": 0}, "`coats` must be a whole number from 1 to 99"),
        ({"frame_colour": {"a": 1}}, "`frame_colour` must be text"),
        ({"dabs": [0.5] * 6}, "--max-steps"),
        ({"dabs": [0.5, 2]}, "`dabs` must be from 0 to 1"),
        ({"dabs": [10**400]}, "only finite numbers"),
        ({"slogans": ["a", "long"]}, "Shorten it to 3"),
        ({"num_inference_steps": 6}, "--max-steps"),
        ({"num_frames": 2000}, "--max-frames"),
        ({"mask_image": __file__}, "must be an upload"),
        ({"ref_audio": __file__}, "must be an upload"),
        ({"coat": 1}, "Did you mean 'coats'"),
    ],
)
def test_the_rest_is_refused(server, options, message):
    answer = post(server, **options)
    assert answer.status_code == 400
    assert message in answer.json()["error"]["message"]


def test_bodies_have_their_options_limits_and_errors(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    steps = schemas["ImageRequest"]["properties"]["num_inference_steps"]
    assert {"type": "integer", "minimum": 1, "maximum": 10_000} in steps["anyOf"]
    assert steps["description"] == "How many denoising steps to take"
    assert schemas["SpeechRequest"]["properties"]["ref_text"]["anyOf"][0]["maxLength"] == 4096
    error = post(server, width=0).json()["error"]
    assert error["param"] == "width"
    assert error["message"].startswith("`width` must be a whole number from 1 to 8192, not 0.")
