import pytest


def on_the_hub(name):
    """Skips the test if the model is neither cached nor within reach. npgpt itself then downloads the weights."""
    from huggingface_hub import hf_hub_download

    try:  # by the Hub's own client, so that a fault of ours is never mistaken for a missing network
        hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"the Hub can't be reached: {error}")
    return name
