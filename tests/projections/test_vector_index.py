import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub.constants  # noqa: F401  (It finds its cache before a test moves HOME.)
import pytest

from support.conversation import assistant, context, system, user
from support.embedder import Topics
from support.facts import Notes, note
from turnledger import AsyncLedger, InvalidArgument, Ledger, MiniLM, MissingExtra, StoreError

pytestmark = pytest.mark.every_store


@pytest.fixture
def embedder():
    return Topics()


@pytest.fixture
def hybrid(any_url, embedder):
    with Ledger(any_url, embedder=embedder) as ledger:
        yield ledger


def found(ledger, query, **options):
    return [hit.text for hit in ledger.search(query, **options)]


def test_meaning_finds_what_shares_no_word_and_words_still_lead(hybrid):
    for text in ("a pony", "a zebra", "a train"):
        hybrid.create().append(system("horse"), context("horse"), user(text))
    assert found(hybrid, "horse") == ["a zebra", "a pony"]
    assert found(hybrid, "pony") == ["a pony", "a zebra"]
    assert found(hybrid, " ") == []


@pytest.mark.parametrize("name", ["zebra_count", "zebraCount", "src/zebra/count.py"])
def test_a_whole_identifier_outranks_its_parts_however_near_their_meaning(hybrid, name):
    hybrid.create().append(*[user("nothing much")] * 9)
    hybrid.create().append(user(f"{name} train train train"))
    hybrid.create().append(user("count the zebra " * 10 + "py src"))
    assert name in found(hybrid, name)[0]


def test_an_append_embeds_nothing_and_a_passage_is_embedded_once(hybrid, embedder):
    hybrid.create().append(user("pony"))
    assert embedder.seen == []
    hybrid.project()
    assert found(hybrid, "horse") == found(hybrid, "horse") == ["pony"]
    assert embedder.seen == ["pony", "horse", "horse"]


def test_meaning_keeps_to_the_tenant_the_filters_and_the_live_facts(hybrid):
    hybrid.for_tenant("other").create(user="ann").append(user("pony other"))
    hybrid.create(user="ann", labels=["vip"]).append(user("pony ann"), assistant("pony reply"))
    bob = hybrid.create(user="bob")
    bob.append(user("pony bob"))
    note(bob, "pony old", id="old", shared=True)
    note(bob, "pony new", replaces=("old",), shared=True)
    assert set(found(hybrid.for_user("ann"), "horse")) == {"pony ann", "pony reply", "pony new"}
    assert found(hybrid, "horse", labels=["vip"], role="user") == ["pony ann"]


def test_a_failing_embedder_leaves_search_by_words_and_commits_alone(hybrid, embedder, caplog):
    embedder.failure = RuntimeError("could not embed: pony")
    hybrid.create().append(user("pony"), assistant("horse"))
    assert found(hybrid, "horse") == ["horse"]
    assert [view.error for view in hybrid.project()][-2:] == [None, "RuntimeError after position 0"]
    assert "words alone" in caplog.records[0].detail
    assert "pony" not in repr([vars(record) for record in caplog.records])
    embedder.failure = None
    assert found(hybrid, "horse") == ["horse", "pony"]


@pytest.mark.parametrize("vectors", [None, [], [[]], [[1], [1, 2]], [["x"]], [[float("nan")]]])
def test_a_malformed_vector_is_named_and_not_stored(vectors, caplog):
    with Ledger("memory://", embedder=SimpleNamespace(name="x", embed=lambda _: vectors)) as ledger:
        ledger.create().append(user("pony"))
        assert found(ledger, "pony") == ["pony"]
        assert "embed()" in caplog.records[0].detail
        assert not ledger.project()[-1].position


def test_embedding_holds_up_no_other_view_and_no_search_that_does_not_catch_up(any_url):
    class Meddling(Topics):
        def embed(self, texts):
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(meanwhile).result() == ["pony"]
            return super().embed(texts)

    def meanwhile():
        ledger.rebuild("memory")
        return found(ledger, "pony", catch_up=False)

    with Ledger(any_url, embedder=Meddling()) as ledger:
        ledger.create().append(user("pony"))
        assert not any(view.error for view in ledger.project())


def test_vectors_belong_to_the_embedders_name(durable_url):
    first, same, other = Topics(), Topics(), Topics("other")
    for embedder in (first, other, same):
        with Ledger(durable_url, embedder=embedder) as ledger:
            if embedder is first:
                ledger.create().append(user("pony"))
            assert found(ledger, "horse") == ["pony"]
    assert (other.seen, same.seen) == (["horse", "pony"], ["horse"])


def test_a_fact_whose_type_is_registered_during_its_batch_is_not_lost(url):
    class Meddling(Topics):
        def embed(self, texts):
            ledger.session("s").state(Notes)
            return super().embed(texts)

    with Ledger(url) as writer, Ledger(url, embedder=Meddling()) as ledger:
        writer.create("s").append(user("train"))
        note(writer.session("s"), "pony")
        ledger.project()
        assert found(ledger, "horse") == ["pony"]


def test_many_equal_passages_are_still_found(hybrid):
    hybrid.create().append(*[user("pony")] * 120)
    assert len(found(hybrid, "horse")) == 10


def test_a_speakers_name_is_left_out_of_the_embedded_query(hybrid, embedder):
    hybrid.create().append(user("pony", name="Alice"))
    hybrid.search("Alice's horse")
    hybrid.search("Alice")
    assert embedder.seen == [" horse", "pony", "Alice"]


def test_the_async_ledger_takes_the_same_options(embedder):
    async def run():
        async with AsyncLedger("memory://", embedder=embedder, search_tool_output=True) as ledger:
            await (await ledger.create()).append(user("pony"), assistant("yes"))
            return await ledger.search("horse", role=["user", "tool"], neighbours=1)

    assert [hit.after[0].text for hit in asyncio.run(run())] == ["yes"]


@pytest.mark.parametrize("wrong", ["minilm", MiniLM, SimpleNamespace(embed=print)])
def test_what_is_no_embedder_is_refused_before_a_store_is_made(wrong, url, path):
    with pytest.raises(InvalidArgument, match="embedder"):
        Ledger(url, embedder=wrong)
    assert not path.exists()


def test_the_extra_is_imported_only_on_use_and_a_missing_one_is_named(monkeypatch):
    program = (
        "import sys, turnledger.cli; turnledger.Ledger('memory://').search('x');"
        "assert not {'numpy', 'onnxruntime', 'tokenizers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    monkeypatch.setitem(sys.modules, "numpy", None)
    for use in (MiniLM, lambda: Ledger("memory://", embedder=Topics())):
        with pytest.raises(MissingExtra, match=r"pip install 'turnledger\[semantic\]'"):
            use()


def test_a_folder_without_a_sound_model_is_named(cli, on_disk, tmp_path):
    on_disk.create().append(user("pony"))
    ran = cli("--embedder", tmp_path, "search", "pony")
    assert (ran.status, "does not hold the model" in ran.err) == (1, True)
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / name).write_text("?")
    ran = cli("--embedder", tmp_path, "search", "pony")
    assert (ran.status, "pony" in ran.out, "could not be loaded" in ran.err) == (0, True, True)


def test_the_real_model_finds_a_paraphrase_and_leaves_an_identifier_first():
    model = MiniLM(threads=1)
    try:
        model.embed(["\0 " * 1000])
    except StoreError as error:
        if not error.retryable:
            raise
        pytest.skip(str(error))
    said = ["My puppy is ill.", "The invoice is overdue.", "See err_4711.", "Some error occurred."]
    with Ledger("memory://", embedder=model) as ledger:
        ledger.create().append(*map(user, said))
        assert found(ledger, "sick dog")[0] == said[0]
        assert found(ledger, "err_4711")[0] == said[2]
