"""Scripts for teams."""

from support.wire import call

from treadle import Agent


def member(name, **options):
    return Agent(name=name, instructions=name, **options)


def by_agent(**scripts):
    """Each agent's replies, by its turn. The last one repeats."""

    def answer(seen):
        script = scripts[seen.system.split()[0]]
        reply = script[min(seen.turn, len(script)) - 1]
        return reply(seen) if callable(reply) else reply

    return answer


def dispatch(name, task="Work."):
    return call("dispatch_agent", agent=name, task=task)


def results(seen):
    return " | ".join(seen.results)
