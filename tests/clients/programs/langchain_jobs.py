"""LangChain's ordinary jobs."""

from typing import Literal

from jobs import GIVEN, run_jobs
from langchain.agents import create_agent
from langchain.messages import HumanMessage
from langchain.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel


def chat_model(server, **options):
    url, model = GIVEN[server]
    settings = {"temperature": 0, "max_tokens": 64, "max_retries": 0} | options
    return ChatOpenAI(base_url=url, model=model, api_key="none", **settings)


class Capital(BaseModel):
    city: str
    continent: Literal["Europe", "Asia", "Africa"]


@tool
def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"It is snowing in {city}."


def invoke():
    answer = chat_model("voice").invoke(GIVEN["question"])
    return answer.text, answer.usage_metadata["output_tokens"]


def stream():
    return [chunk.text for chunk in chat_model("voice").stream(GIVEN["question"])]


def responses_api():
    model = chat_model("voice", use_responses_api=True)
    return "".join(chunk.text for chunk in model.stream(GIVEN["question"]))


def structured_output():
    model = chat_model("voice").with_structured_output(Capital)
    return model.invoke(GIVEN["question"]).model_dump()


def forced_tool_loop():
    model, messages = chat_model("voice"), [HumanMessage(GIVEN["weather_question"])]
    bound = model.bind_tools([weather], tool_choice="any", parallel_tool_calls=False)
    messages.append(answer := bound.invoke(messages))
    messages += [weather.invoke(call) for call in answer.tool_calls]
    return [call["args"] for call in answer.tool_calls], model.invoke(messages).text


def agent():
    graph = create_agent(chat_model("stand_in", max_tokens=256, streaming=True), [weather])
    messages = graph.invoke({"messages": [HumanMessage(GIVEN["two_calls"])]})["messages"]
    return [(message.type, message.text) for message in messages[1:]]


def embeddings():
    url, model = GIVEN["embedder"]
    # Otherwise it downloads OpenAI's tokenizer, and sends that one's tokens.
    embedder = OpenAIEmbeddings(
        base_url=url, model=model, api_key="none", check_embedding_ctx_length=False
    )
    texts = ["The bank raised its rates.", "A kitten sleeps on the sofa.", "It will rain today."]
    store = InMemoryVectorStore.from_texts(texts, embedder)
    return [store.similarity_search(query, k=1)[0].page_content for query in ("cat", "money")]


def picture():
    question = {"type": "text", "text": "What color is this picture?"}
    image = {"type": "image", "base64": GIVEN["red_png"], "mime_type": "image/png"}
    return chat_model("seer", max_tokens=12).invoke([HumanMessage([image, question])]).text


run_jobs(
    invoke, stream, responses_api, structured_output, forced_tool_loop, agent, embeddings, picture
)
