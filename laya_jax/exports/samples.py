"""What an export is checked on by default: every type of question, and rows of many lengths."""

from laya_jax.prompt.questions import Questions

NAME = "the built-in texts"
QUESTIONS: Questions = {
    "topic": {
        "type": "choice",
        "instructions": "What is this about?",
        "criteria": ["a card", "a payment", "an account", "a delivery", "something else"],
    },
    "urgency": {
        "type": "score",
        "instructions": "How urgent is it?",
        "criteria": ["can wait", "today", "right now"],
    },
    "refund": {"type": "noul", "instructions": "Does the writer ask for money back?"},
}
_TEXTS = [
    "My card was swallowed by the cash machine outside the station.",
    "I was charged twice for one lunch. Please send one of the payments back.",
    "How do I change the address on my account?",
    "The parcel was due on Monday and it has still not come.",
    "Someone has taken 400 euros from my account and they are still spending!",
    "Thanks, that worked.",
    "Is there a fee for withdrawing cash abroad?",
    "I can't log in since the update, and my rent is due tonight.",
    "The kettle arrived cracked, so I would like a refund rather than another one.",
    "Why is my transfer from last week still pending?",
    "Close my account, please. No hurry.",
    "Can I get a second card for my daughter?",
    "What will the weather be like on Sunday?",
    "The exchange rate on my statement is not the one that the app showed.",
    "pin blocked, at the till now, help",
    "Meine Überweisung ist seit drei Tagen nicht angekommen.",
    "¿Me pueden devolver el dinero del pedido 5512?",
    "我的卡丢了 😟",
]
STATES: list[object] = [
    *_TEXTS,
    {"subject": "Invoice 2041", "body": "The total is wrong.", "amount": 89.5},
    [{"role": "user", "content": _TEXTS[3]}, {"role": "assistant", "content": "Let me look."}],
    " ".join(_TEXTS[4:11]),  # These two pass a local layer's window.
    " ".join(_TEXTS),
]
