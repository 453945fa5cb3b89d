"""Through the service, with JSON and the database in between, answers still repeat bit for bit."""

from tests.support.processes import COMPLETIONS, line
from tests.support.stores import text


def test_a_batch_a_cold_request_and_one_with_n_give_the_same_choices_and_name_their_numerics(server):
    prompt, options = text("repeatable", 700), {"logprobs": 3, "temperature": 0.8, "max_tokens": 12}
    batch = server.finish(server.submit([line(str(n), prompt, seed=n, **options) for n in range(3)], COMPLETIONS))
    shared = [each["response"]["body"] for each in server.lines(batch.output_file_id)]
    request = line("", prompt, seed=0, n=3, cache_prompt=False, **options)["body"]
    cold = server.http.post(COMPLETIONS, json=request).json()

    cached = [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in (*shared, cold)]
    assert sorted(cached) == [0, 0, 699, 699]
    assert [body["choices"][0] | {"index": n} for n, body in enumerate(shared)] == cold["choices"]
    assert {body["numerics"] for body in shared} == {cold["numerics"]}
    assert cold["numerics"].startswith("v3-float16-")
