import asyncio

from homeserve.process.semaphore import PrioritySemaphore, Ticket
from tests.support.engine import in_event_loop


@in_event_loop
async def test_the_most_urgent_goes_first_and_senders_take_turns():
    semaphore, order = PrioritySemaphore(), []

    async def use(name, ticket):
        await semaphore.acquire(ticket)
        await asyncio.sleep(0)
        order.append(name)
        semaphore.release(ticket)

    tickets = {f"flood {n}": Ticket(4, "script") for n in range(3)}
    tickets |= {"tags": Ticket(4, "karakeep"), "voice": Ticket(0, "kitchen")}
    await asyncio.gather(*(use(*each) for each in tickets.items()))
    assert order == ["flood 0", "voice", "tags", "flood 1", "flood 2"] and not semaphore


@in_event_loop
async def test_a_waiter_that_leaves_as_its_turn_comes_passes_it_on():
    semaphore, tickets = PrioritySemaphore(), [Ticket() for _ in range(3)]
    await semaphore.acquire(tickets[0])
    leaver, stayer = (asyncio.create_task(semaphore.acquire(ticket)) for ticket in tickets[1:])
    await asyncio.sleep(0)
    semaphore.release(tickets[0])
    leaver.cancel()
    await stayer
    assert len(semaphore) == 1
