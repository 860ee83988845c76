// An agent in another language: environment.command=[node,agent.js]. It votes over three replies.
const row = JSON.parse(require("fs").readFileSync(0, "utf8"));

async function ask() {
  const response = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { Authorization: `Bearer ${process.env.OPENAI_API_KEY}`, "Content-Type": "application/json" },
    body: JSON.stringify({ model: "policy", messages: row.messages }),
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return (body.choices[0].message.content.match(/\d+/g) ?? [""]).at(-1);
}

Promise.all([ask(), ask(), ask()]).then((answers) => {
  const votes = (answer) => answers.filter((other) => other === answer).length;
  console.log(JSON.stringify([...answers].sort().sort((a, b) => votes(b) - votes(a))[0]));
});
