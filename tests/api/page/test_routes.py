"""The page's HTML, from the real application on a real database. A test moves the batches on, and there is no model."""

import gzip
import html
import re

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import text, update
from sqlalchemy.exc import OperationalError

from prefixq.api.application import create_app
from prefixq.api.limits import Limits
from prefixq.api.page import routes
from prefixq.api.service import Service
from prefixq.api.waiting import JobWaiter
from prefixq.store import failures, files, keys, leases, schema
from prefixq.store.results import Result
from tests.support.database_work import database_work
from tests.support.processes import jsonl, line

MARKUP = "<img src=x onerror=\"alert('&amp;')\">"


@pytest.fixture
def browser(site):
    database = site.queue.database
    limits = Limits(file_bytes=1 << 30, queued_jobs=1000, needs_key=False)
    return TestClient(create_app(Service(database, site.folder, JobWaiter(database), limits, lambda: None, None)))


def words(response):
    """The page's text, as one line."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def submit(site, name, content, filename=None, **columns):
    tenant = columns.get("tenant", "default")
    batch = site.submit(name, content, **columns)
    site.queue.execute(update(schema.files).filter_by(id=name).values(filename=filename or name, tenant=tenant))
    site.settle()
    return batch


def answer(site, count, text="ok", **tokens):
    lease = site.queue.lease()
    result = Result("completed", 200, {"choices": [{"text": text, "finish_reason": "stop"}]}, **tokens)
    site.queue.do(leases.commit, lease, {job.pk: result for job in site.queue.claim(lease)[:count]})
    site.queue.do(leases.revoke, lease, crashed=False)
    site.settle()


def test_without_batches_it_shows_how_to_submit_and_what_is_missing(site, browser):
    page = words(browser.get("/"))
    assert "prefixq submit requests.jsonl --url http://testserver" in page
    assert "default no live worker" in page
    assert "No dispatcher is running, so jobs are kept and wait. Start prefixq dispatcher." in page
    site.queue.lease()
    site.dispatcher.sweep()
    page = words(browser.get("/"))
    assert ("default 1 live worker" in page, "jobs are kept and wait" in page) == (True, False)


def test_a_running_batch_has_its_progress_its_end_and_its_share_cached(site, browser):
    batch = submit(site, "tickets.jsonl", 8, metadata={"team": "support"})
    assert "waiting for its first result" in words(browser.get("/"))
    answer(site, 2, prompt_tokens=1000, cached_tokens=875, generated_tokens=3)
    site.set(batch, in_progress_at=batch().now - 3660)
    for path in ("/", f"/batches/{batch().id}"):
        page = words(browser.get(path))
        assert "tickets.jsonl in progress" in page
        assert "team support" in page
        assert "2 of 8 succeeded ends in about 3 h 3 min" in page
        assert "87.5% of the prompt tokens" in page
        assert "Cached1,750 Prefilled250 Generated6" in page


def test_failures_are_grouped_by_cause_and_the_commonest_comes_first(site, browser):
    bad = [line("hot", [5], temperature=9), *(line(f"none{at}", [5], n=0) for at in range(12))]
    batch = submit(site, "in", jsonl([*bad, line("waits", [5]), line("waits too", [5])]))
    site.cancel(batch)
    site.settle()
    page = words(browser.get(f"/batches/{batch().id}"))
    causes = r"12 invalid_value n Invalid 'n'.* first was none0 2 batch_cancelled .* 1 invalid_value temperature .* hot"
    assert re.search(causes, page)
    assert "15 failed" in page
    assert re.search("12 . invalid_value Invalid 'n'", words(browser.get("/")))


def test_made_up_options_make_no_more_than_a_few_causes_and_all_are_counted(site):
    batch = submit(site, "in", jsonl([line(str(at), [5], **{f"option{at}": 1}) for at in range(60)]))
    causes = failures.commonest_first(batch().failure_causes)
    assert (len(causes), sum(cause.count for cause in causes)) == (failures.MOST_CAUSES + 1, 60)


def test_a_refused_file_shows_its_lines(site, browser):
    batch = submit(site, "in", jsonl([line("a", [5])] * 3))
    assert "Line 2: The custom_id 'a' is also on line 1" in words(browser.get("/"))
    assert re.search("2 duplicate_custom_id .* In lines 2, 3", words(browser.get(f"/batches/{batch().id}")))


def test_refused_lines_that_lack_different_fields_are_told_apart(site, browser):
    lines = [line(str(at), [5]) | {field: None} for at, field in enumerate(("url", "body", "url"))]
    batch = submit(site, "in", jsonl(lines))
    page = words(browser.get(f"/batches/{batch().id}"))
    assert re.search("has no 'url'.* In lines 1, 3 .* has no 'body'.* In line 2", page)


def test_users_text_stays_text(site, browser):
    odd = f"{MARKUP}\0\ud800"
    lines = [line(odd, odd.removesuffix("\ud800")), line("bad", [5], **{MARKUP: 1})]
    batch = submit(site, "in", jsonl(lines), filename=f"../{odd}", metadata={odd: odd})
    answer(site, 1, odd)
    site.post(MARKUP)
    home, own = browser.get("/"), browser.get(f"/batches/{batch().id}")
    assert "<img src=x" not in home.text + own.text + browser.get(f"/batches/{MARKUP}").text
    # The title, the heading, the metadata's name and value, the id, the prompt and the answer.
    assert words(own).count(f"{MARKUP}\0") == 7
    assert "default-src 'none'" in own.headers["content-security-policy"]
    assert browser.get("/files/in").headers["content-disposition"].startswith("attachment; filename*=UTF-8''%3Cimg%20")


def test_the_first_results_have_the_ends_of_their_prompts_until_the_file_is_deleted(site, browser):
    rubric = [{"role": "system", "content": "A rubric."}]
    parts = [{"type": "text", "text": "word " * 100 + "Is it late?"}]
    lines = [line("chat", messages=[*rubric, {"role": "user", "content": parts}]), line("ids", [5, 6])]
    batch = submit(site, "in", gzip.compress(b"\n" + jsonl(lines)))
    assert words(browser.get(f"/batches/{batch().id}")).count("Not finished yet") == 2
    answer(site, 1, "Yes.")
    answer(site, 1, "long " * 60_000)
    page = words(browser.get(f"/batches/{batch().id}"))
    assert re.search(r"chat ….{380,390}Is it late\? .* ids \[5, 6\]", page)
    assert ("Yes." in page, "too large to show" in page) == (True, True)
    site.queue.do(files.delete, "default", "in")
    page = words(browser.get(f"/batches/{batch().id}"))
    assert ("Is it late" in page, "Input" in page, "Yes." in page) == (False, False, True)


def test_a_key_shows_its_tenants_work_alone_until_it_is_revoked(site, browser):
    own, other = submit(site, "anns", 1, tenant="ann"), submit(site, "bobs", 1, tenant="bob")
    site.post("Hello", "bob")
    key_id, key = site.queue.do(keys.create, "ann")
    site.queue.do(keys.create, "bob")
    for path in ("/", f"/batches/{own().id}", "/files/anns"):
        refused = browser.get(path)
        assert (refused.status_code, "Sign in" in refused.text, "anns" in refused.text) == (401, True, False)
    assert "not known" in browser.post("/sign-in", data={"key": key[:-1]}).text
    assert "anns" in browser.get("/", headers={"authorization": f"Bearer {key}"}).text

    signed_in = browser.post("/sign-in", data={"key": f" {key}\n", "batch_id": own().id})
    assert signed_in.url.path == f"/batches/{own().id}"
    home = browser.get("/").text
    assert ("anns" in home, "bobs" in home, "single jobs" in home) == (True, False, False)
    paths = ("/files/anns", "/files/bobs", f"/batches/{other().id}", "/v1/batches")
    assert [browser.get(path).status_code for path in paths] == [200, 404, 404, 401]

    (token,) = browser.cookies.values()
    assert browser.get("/v1/batches", headers={"authorization": f"Bearer {token}"}).status_code == 401
    assert site.read(keys.tenant_of_page_token, f"{key_id}.{'0' * 64}") is None
    assert browser.post("/sign-out").status_code == 401
    assert browser.post("/sign-in", data={"key": key}).status_code == 200
    site.queue.do(keys.revoke, key_id)
    assert browser.get("/").status_code == 401


def test_without_the_database_a_page_keeps_trying_and_the_answer_to_a_form_does_not(site, browser, monkeypatch):
    def refuse():
        raise OperationalError(None, None, ConnectionRefusedError("Connection refused"))

    monkeypatch.setattr(site.queue.database, "read", refuse)
    pages = [browser.get("/"), browser.post("/sign-in", data={"key": "any"})]
    assert [(page.status_code, "data-refresh" in page.text) for page in pages] == [(503, True), (503, False)]


def test_older_batches_are_a_link_away(site, browser, monkeypatch):
    monkeypatch.setattr(routes, "BATCHES_LISTED", 2)
    for name in ("first", "second", "third"):
        submit(site, f"{name}.jsonl", b"no JSON")
    home = browser.get("/")
    older = browser.get(re.search(r'href="\.(/\?after=\w+)"', home.text)[1])
    assert [re.findall(r"(\w+)\.jsonl", page.text) for page in (home, older)] == [["third", "second"], ["first"]]
    oldest = re.search(r"batch_\w+", older.text)[0]
    beyond = words(browser.get(f"/?after={oldest}"))
    assert ("no older batches" in beyond, "No batches yet" in beyond) == (True, False)


def add_jobs(site, batch, first, last):
    """Adds lines that have succeeded, have failed or wait, and as many single jobs of two tenants."""
    site.queue.execute(
        text(f"""
            WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})
            INSERT INTO jobs (id, batch_pk, line, url, model_pk, priority, crashes, created_at, tenant,
                status, finished_at)
            SELECT 'job_' || n, CASE WHEN n % 2 = 0 THEN {batch().pk} END, n, '/', {batch().model_pk}, 0, 0, 0,
                CASE WHEN n % 4 = 1 THEN 'other' ELSE 'default' END,
                CASE n % 3 WHEN 0 THEN 'completed' WHEN 1 THEN 'failed' ELSE 'queued' END,
                CASE WHEN n % 3 < 2 THEN 1 END
            FROM numbers
        """)
    )


def add_batches(site, first, last):
    """Adds open and ended batches of two tenants."""
    site.queue.execute(
        text(f"""
            WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})
            INSERT INTO batches (id, scope, input_file_id, total, prepared, completed, failed, prompt_tokens,
                cached_tokens, generated_tokens, created_at, completed_at, tenant, status)
            SELECT 'batch_' || n, '', 'in', 0, 0, 0, 0, 0, 0, 0, 0, 1,
                CASE WHEN n % 4 < 2 THEN 'other' ELSE 'default' END,
                CASE WHEN n % 2 = 0 THEN 'completed' ELSE 'validating' END
            FROM numbers
        """)
    )


@pytest.mark.parametrize("many", [5000, pytest.param(500_000, marks=pytest.mark.slow)])
def test_a_page_view_costs_the_same_with_many_jobs_and_batches_as_with_500(site, browser, many):
    batch = submit(site, "in", 8)
    answer(site, 4)

    def view_both():
        assert [browser.get(path).status_code for path in ("/", f"/batches/{batch().id}")] == [200, 200]

    add_jobs(site, batch, 11, 500)
    add_batches(site, 1, 100)
    view_both()  # Postgres forgets the index entries of dead rows when it first meets them.
    with_few = database_work(site.queue.database, view_both)
    add_jobs(site, batch, 501, many)
    add_batches(site, 101, 5000)
    assert 0 < database_work(site.queue.database, view_both) <= with_few * 1.05
