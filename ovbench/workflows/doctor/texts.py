"""The texts that a model is tried with. All are model-written."""

SENTENCES = (
    "There are seven days in a week, twelve months in a year, and twenty-four hours in a day. "
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday.",
    "Water freezes at zero degrees Celsius and boils at one hundred degrees Celsius. When it freezes, "
    "it turns into ice, and when it boils, it turns into steam.",
    "She opened the door, took off her coat and sat down at the kitchen table. It had been a long day, "
    "and all she wanted was a cup of tea and a good night's sleep.",
    "The Earth goes around the Sun, and the Moon goes around the Earth. The Sun rises in the east "
    "in the morning and sets in the west in the evening.",
    "If you have any questions about your order, please do not hesitate to contact us. We will do our "
    "best to get back to you as soon as possible.",
    "London is the capital of the United Kingdom, and it is one of the largest cities in Europe. "
    "Millions of people from all over the world visit it every year.",
)
"""Plain and predictable, so that any general model finds them easy."""
SENTENCE_BYTES = sum(len(text.encode()) for text in SENTENCES)

QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan? Answer in one word.": "tokyo",
}
"""With a word that a right answer holds."""

OPENINGS = ("Once upon a time, a little girl went to the",)
"""For a model that only continues text."""

EVERYDAY = (
    "Hello, world! It's a fine day, isn't it?",
    "In 1984 they paid $3,205.50 for 17 of them (about 8%).",
    "First line\nsecond line\n\nA new paragraph",
)
UNUSUAL = (
    " one space before, two  between and    four more",
    "def add(a, b):\n\treturn a + b",
    "Größere Übungen für zwölf Bären an der Straße",
    "今天天气很好，我们去公园散步吧。",
    "Well done 🎉👍🏽 and thanks",
)


def new_tokens(prompt: str) -> int:
    """The user's own prompts get more."""
    return 48 if prompt in (*QUESTIONS, *OPENINGS) else 128
