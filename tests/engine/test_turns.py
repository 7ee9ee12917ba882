import asyncio

from homeserve.engine.turns import Claim, Turns
from tests.support.engine import in_event_loop


@in_event_loop
async def test_the_most_urgent_goes_first_and_senders_take_turns():
    turns, order = Turns(), []

    async def use(name, claim):
        await turns.acquire(claim)
        await asyncio.sleep(0)
        order.append(name)
        turns.release(claim)

    claims = {f"flood {n}": Claim(4, "script") for n in range(3)}
    claims |= {"tags": Claim(4, "karakeep"), "voice": Claim(0, "kitchen")}
    await asyncio.gather(*(use(*each) for each in claims.items()))
    assert order == ["flood 0", "voice", "tags", "flood 1", "flood 2"] and not turns


@in_event_loop
async def test_a_waiter_that_leaves_as_its_turn_comes_passes_it_on():
    turns, claims = Turns(), [Claim() for _ in range(3)]
    await turns.acquire(claims[0])
    leaver, stayer = (asyncio.create_task(turns.acquire(claim)) for claim in claims[1:])
    await asyncio.sleep(0)
    turns.release(claims[0])
    leaver.cancel()
    await stayer
    assert len(turns) == 1
