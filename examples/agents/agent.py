from openai import OpenAI

client = OpenAI()  # it finds the trainer in OPENAI_BASE_URL and OPENAI_API_KEY


def solve(prompt: str) -> str | None:
    chat: list = [{"role": "user", "content": prompt}]
    draft = client.chat.completions.create(model="policy", messages=chat).choices[0].message
    chat += [draft, {"role": "user", "content": "Check that, and give only the number."}]
    return client.chat.completions.create(model="policy", messages=chat).choices[0].message.content
