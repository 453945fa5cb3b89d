"""Answer many customer questions from one handbook, and label a table of reviews. Both are made up for this demo."""

import json
import subprocess
import sys
from pathlib import Path

import prefixq

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def answer_questions() -> int:
    handbook = (HERE / "handbook.txt").read_text()
    questions = (HERE / "questions.txt").read_text().splitlines()
    batch, answers = Path("build/demo/questions.jsonl"), Path("build/demo/answers.jsonl")
    batch.parent.mkdir(parents=True, exist_ok=True)
    with batch.open("w") as file:
        for number, question in enumerate(questions, 1):
            # What all requests share comes first, and what differs comes last.
            prompt = f"{handbook}\nAnswer from the handbook above, in one short sentence.\nQuestion: {question}"
            body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 48}
            line = {"custom_id": f"q{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)

    arguments = ["run", str(batch), "-o", str(answers), "--model", MODEL]
    print(f"{len(questions)} questions about one handbook\n$ prefixq {' '.join(arguments)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "prefixq", *arguments]):
        return status

    bodies = [json.loads(line)["response"]["body"] for line in answers.read_text().splitlines()]
    for question, body in zip(questions, bodies, strict=True):
        print(f"\nQ: {question}\nA: {body['choices'][0]['message']['content']}")
    prompt_tokens = sum(body["usage"]["prompt_tokens"] for body in bodies)
    computed = prompt_tokens - sum(body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies)
    print(f"\nComputed {computed:,} of {prompt_tokens:,} prompt tokens; the rest were reused.")
    return 0


def label_reviews() -> None:
    print("\nA table of reviews, through prefixq.run", flush=True)
    rows = prefixq.run(
        HERE / "reviews.csv",
        model=MODEL,
        prompt="Give the sentiment in one word: {text}",
        choices=["Positive", "Negative"],
        probabilities=True,
    )
    print(f"\n{'answer':<10}{'confidence':<12}text")
    for row in rows:
        print(f"{row['answer']:<10}{row['confidence']:<12.2f}{row['text']}")


if __name__ == "__main__":
    if status := answer_questions():
        sys.exit(status)
    label_reviews()
