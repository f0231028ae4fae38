"""Makes the problems of the preset `smol`: `python tests/support/stories.py` rewrites the kit's two files.

Each is a two-sentence story and a question whose answer stands in it. The held-out stories share no name, place or
thing with those for training.
"""

import random

from lorakit.local import toy
from lorakit.task.data import save_problems

NAMES = "Maria Omar Lena Tom Priya Jonas Aiko Sam Nadia Felix Rosa Ivan Grace Hugo Amara Leo Sofia Ben Mei Carlos"
CITIES = "Lisbon Oslo Cairo Denver Tokyo Lima Dublin Nairobi Vienna Boston Madrid Seoul Toronto Athens Sydney Prague"
THINGS = "lamp guitar kettle bicycle camera scarf clock mirror ladder basket helmet teapot blanket violin kite map"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
STORIES = [
    "On {day}, {one} took the train to {city}. There {other} was waiting with a {thing}.",
    "{one} and {other} met in {city} on {day}. {other} had just bought a {thing}.",
    "{other} carried a {thing} all over {city}. On {day}, {one} came to help.",
]
QUESTIONS = [  # for each story, by what is asked for
    {"one": "Who took the train?", "other": "Who was waiting?", "thing": "What did {other} have?"},
    {"other": "Who had bought something?", "city": "Where did they meet?", "thing": "What had {other} bought?"},
    {"one": "Who came to help?", "day": "When did {one} come?", "thing": "What did {other} carry?"},
]


def problems(count, held_out):
    rng, made = random.Random(count), {}
    names, cities, things = (
        words.split()[-5:] if held_out else words.split()[:-5] for words in (NAMES, CITIES, THINGS)
    )
    while len(made) < count:
        facts = dict(zip(("one", "other"), rng.sample(names, 2), strict=True))
        facts |= {"city": rng.choice(cities), "thing": rng.choice(things), "day": rng.choice(DAYS.split())}
        kind = rng.randrange(len(STORIES))
        wanted, question = rng.choice(list(QUESTIONS[kind].items()))
        made[f"{STORIES[kind]} {question}".format(**facts)] = facts[wanted]
    return [{"prompt": prompt, "answer": answer} for prompt, answer in made.items()]


if __name__ == "__main__":
    folder = toy.FOLDERS["toy-stories"]
    folder.mkdir(exist_ok=True)
    save_problems(problems(256, held_out=False), folder / toy.TRAIN.name)
    save_problems(problems(48, held_out=True), folder / toy.HELD_OUT.name)
