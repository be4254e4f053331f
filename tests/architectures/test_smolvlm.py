"""SmolVLM's real weights behind a real server, against stock `generate`."""

import base64
import io

import openai
import pytest
from PIL import Image, ImageDraw

from support.server import serving
from support.sight_models import StockModel, parts

pytestmark = pytest.mark.architectures

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What color is the circle?"


def test_the_sdk_gets_stock_generates_tokens_about_a_picture():
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((80, 40, 240, 200), "red")
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    stock = StockModel(SMOLVLM, do_image_splitting=False)  # It makes one tile, and not 13.
    inputs = stock.inputs(QUESTION, [image])
    tokens, logprobs = stock.answer_to(inputs, length=8)
    expected = stock.processor.decode(tokens, skip_special_tokens=True)
    assert "red" in expected.lower()

    with serving(SMOLVLM, "--mm-processor-kwargs", '{"do_image_splitting": false}') as server:

        def chat(content):
            return server.client.chat.completions.create(
                model=SMOLVLM,
                messages=[{"role": "user", "content": content}],
                max_tokens=8,
                temperature=0,
                logprobs=True,
            )

        reply = chat(parts(QUESTION, [url]))
        (choice,) = reply.choices
        assert choice.message.content == expected
        assert [each.logprob for each in choice.logprobs.content] == logprobs
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        assert reply.usage.completion_tokens == len(tokens)

        content = [
            {"type": "input_image", "image_url": url},
            {"type": "input_text", "text": QUESTION},
        ]
        response = server.client.responses.create(
            model=SMOLVLM, input=[{"role": "user", "content": content}], temperature=0
        )
        assert response.output_text.startswith(expected)
        assert response.usage.input_tokens_details.cached_tokens >= 64

        assert chat(parts("What is <image>?", [url])).choices[0].message.content
        assert chat("What is <image>?").choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="pictures"):
            chat(parts(QUESTION, [url] * 65))
