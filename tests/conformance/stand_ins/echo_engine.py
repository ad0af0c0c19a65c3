import asyncio


async def generate(request):
    """Misses every limit, which the frontend must then enforce."""
    for token_id in request["token_ids"]:
        if token_id not in request["eos_token_ids"]:
            await asyncio.sleep(0.01)
            yield {"token_ids": [token_id]}
