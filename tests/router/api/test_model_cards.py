"""What /v1/models says of a model."""


async def test_a_model_shows_the_type_of_the_weights(real_server):
    await real_server.chat(max_tokens=1)
    (listed,) = (await real_server.client.models.list()).data
    assert listed.quantization == "q8_0"
    assert (await real_server.client.models.retrieve("chat")).quantization == "q8_0"


async def test_an_unknown_type_is_null(server):
    await server.chat()
    assert (await server.http.get("/v1/models/chat")).json()["quantization"] is None
