"""The server's application around a model that is loaded already, so that a test can patch either."""

from npgpt import Model
from npgpt.api.card import Card
from npgpt.loading.options import LoadOptions
from npgpt.server import Settings
from npgpt.server.app import create_app
from npgpt.server.served import Served, card_of
from npgpt.server.table import ModelTable


def app_for(model, settings=Settings(), pooling=None, options=None):  # noqa: B008
    card = card_of("tiny", model.runtime.spec) if isinstance(model, Model) else Card("tiny", ("speech",))
    table = ModelTable([Served(("tiny",), options or LoadOptions("tiny"), pooling=pooling, card=card, model=model)])
    table.described.set()
    table.ready = True
    return create_app(table, settings)


async def announce(address):
    print(f"Serving tiny at {address}/v1")
