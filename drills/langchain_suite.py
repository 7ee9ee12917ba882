"""LangChain's standard tests, for each of its clients. drills/libraries.py runs this in their environment."""

# ruff: noqa: RUF012 - the suite reads its settings from the class

import os

from langchain_anthropic import ChatAnthropic
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from langchain_tests import integration_tests

URL, KEY, MODEL = (os.environ[f"DRILL_{name}"] for name in ("URL", "KEY", "MODEL"))


class Common(integration_tests.ChatModelIntegrationTests):  # type: ignore[misc]
    __test__ = False
    supports_anthropic_inputs = True


class TestChatCompletions(Common):
    __test__ = True
    supports_json_mode = True
    chat_model_class = ChatOpenAI
    chat_model_params = {"model": MODEL, "base_url": f"{URL}/v1", "api_key": KEY, "stream_usage": True}


class TestResponses(TestChatCompletions):
    chat_model_params = TestChatCompletions.chat_model_params | {"use_responses_api": True}


class TestAnthropic(Common):
    __test__ = True
    chat_model_class = ChatAnthropic
    chat_model_params = {"model": MODEL, "base_url": URL, "api_key": KEY}


class TestOllama(Common):
    __test__ = True
    supports_anthropic_inputs = False
    supports_json_mode = True
    has_tool_choice = False
    chat_model_class = ChatOllama
    chat_model_params = {"model": MODEL, "base_url": f"{URL}/k/{KEY}"}
