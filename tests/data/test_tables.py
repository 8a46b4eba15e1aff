"""Tables as people save them, and threads of replies."""

from datetime import UTC, datetime

import pytest

import offrl
from offrl.core.config.data import Data
from offrl.core.errors import UserError
from offrl.data.splits import Splitter
from offrl.data.text.cleaning import Cleaning

TIMES = [datetime(2024, 2, 1, 9, 5), datetime(2024, 1, 31, 23, 50), datetime(2024, 2, 1, 13, 0)]
EXPECTED = [["u:Où est-il?", "a:NA", "u:007"]]
LINKED = "tweet_id,author_id,inbound,created_at,text,in_response_to_tweet_id\n"


def table(spell=str, times=TIMES):
    cells = zip(["Agent", "Customer", "Customer"], map(spell, times), ["NA", "Où est-il?", "007"], strict=True)
    return "Conversation,Role,Time,Text\n" + "".join(f'7,{role},"{time}",{text}\n' for role, time, text in cells)


@pytest.fixture
def read(tmp_path):
    def texts(content, **options):
        (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        found = offrl.read(tmp_path / "a.csv", **options)
        return [[f"{m['role'][0]}:{m['content']}" for m in dialogue["messages"]] for dialogue in found]

    return texts


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.replace(",", "|"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace("Conversation,Role", " CONVERSATION_ID , role "),
        lambda text: "Support export, January\n\n,,,\n" + text.replace("\n", ",\n,,,\n"),
        lambda text: text + text.splitlines()[0],
        lambda text: text.replace("7,Agent", "7.0, agent "),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_dialogues(read, saved):
    assert read(saved(table())) == EXPECTED


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%Y/%m/%d %H:%M",
        "%b %d, %Y %H:%M",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%Y%m%dT%H%M%SZ",
        1,
        1000,
        "days",
    ],
)
def test_any_spelling_of_times_gives_the_same_times(read, tmp_path, spelling):
    def spell(time):
        seconds = time.replace(tzinfo=UTC).timestamp()
        if spelling == "days":
            return seconds / 86400 + 25569
        return time.strftime(spelling) if isinstance(spelling, str) else int(seconds * spelling)

    assert read(table(spell)) == EXPECTED
    assert next(offrl.read(tmp_path / "a.csv"))["messages"][1]["time"] == "2024-02-01T09:05:00+00:00"


def test_day_or_month_is_asked_for_only_when_the_order_depends_on_it(read):
    unclear = table(times=["02/03/2024", "03/02/2024", "04/04/2024"])
    with pytest.raises(UserError, match=r"line 2: '02/03/2024'.*data\.dates=day-first"):
        read(unclear)
    assert read(unclear, dates="day-first") == EXPECTED
    assert read(unclear, dates="month-first") == [["a:NA", "u:Où est-il?", "u:007"]]
    assert read(table(times=["02/03/2024 10:01", "02/03/2024 10:00", "02/03/2024 10:02"])) == EXPECTED


def test_separate_date_and_time_columns_and_zones_are_combined(read):
    assert read("chat,from,date,time,text\n1,agent,2024-01-02,01:00,b\n1,user,2024-01-01,23:00,a\n") == [["u:a", "a:b"]]
    assert read("chat,from,time,text\n1,agent,2024-01-01T09:00Z,b\n1,user,2024-01-01T10:00+02:00,a\n") == [
        ["u:a", "a:b"]
    ]


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (table().encode("cp1252"), "not UTF-8.*data.encoding", {"encoding": "cp1252"}),
        (table().encode("utf-16-le"), "not UTF-8.*data.encoding", {"encoding": "utf-16-le"}),
        (table().replace("Agent", "oak7"), "line 2: cannot tell the role.*'oak7'.*data.agent", {"agent": "Oak7"}),
        (table().replace("Customer", "B"), "data.roles", {"roles": {"B": "user"}}),
        (table().replace("Text", "Said"), "'Said'.*data.columns.text", {"columns": {"text": "said"}}),
        (table().replace("Text", "Text,Body"), "both 'Text' and 'Body'", {"columns": {"text": "Text"}}),
    ],
    ids=range(6),
)
def test_an_unclear_table_names_the_option_that_settles_it(read, content, message, options):
    with pytest.raises(UserError, match=message):
        read(content)
    assert read(content, **options) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table() + '7,Agent,2024-03-01,"never closed\n', "line 5: a quoted cell"),
        (table() + "7,Agent,2024-03-01,Yes, we do\n", "line 5: more cells"),
        (table() + ",Agent,2024-03-01,x\n", "line 5: the cell under 'Conversation' is empty"),
        (table() + "7,,2024-03-01,x\n", "line 5 has no speaker"),
        (table() + "7,Agent,soon,x\n", "line 5: 'soon' is not a time"),
        (table() + "7,Agent,,x\n", "line 5: this message has no time"),
        (table(times=["13/01/2024", "01/13/2024", "01/01/2024"]), "line 2.*day first.*line 3.*month first"),
        (table(times=["23:59", "00:01", "00:02"]), "past midnight"),
        ("chat,role,date,time,text\n1,user,,10:00,a\n", "under 'date' is empty"),
        ("id,role,text\n1,user,a\n2,agent,b\n", "which conversation"),
        (LINKED + "1,c,True,,a,2\n2,s,False,,b,1\n", "circle"),
        (LINKED + "1,c,True,,a,\n1,s,False,,b,\n", "line 3: the id 1 is also"),
    ],
    ids=range(12),
)
def test_no_row_is_lost_or_misplaced_silently(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("date,time", "2024-03-25,2024-03-25 10:00:00", "2024-03-25,2024-03-25T11:00:00Z"),
        ("Created Date", "Mon Mar 25 2024 10:00:00 GMT+0200 (Eastern European Time)", "Mon Mar 25 2024 09:00 GMT+0000"),
        ("timestamp", "15000", "25000"),
    ],
)
def test_awkward_time_columns_keep_the_true_order(read, header, first, second):
    assert read(f"chat,role,text,{header}\n1,agent,b,{second}\n1,user,a,{first}\n") == [["u:a", "a:b"]]


def test_lookalike_ids_and_names_stay_apart(read):
    assert read('chat,from,text\n1,Ai,a\n"1,000",Sam,b\n', agent="Sam") == [["u:a"], ["a:b"]]


def test_a_thread_keeps_its_split_when_another_customer_joins(tmp_path):
    rows = [f"{n},shop,False,,news {n},\n{n + 100},ann,True,,hm,{n}" for n in range(1, 21)]
    joined = [f"{n + 200},bob,True,,oh,{n}" for n in range(1, 21)]
    found = []
    for lines in (rows, rows + joined):
        (tmp_path / "a.csv").write_text(LINKED + "\n".join(lines))
        found.append({d.id: split for split, d in Splitter(Data(path=str(tmp_path), test_share=0.4), Cleaning())})
    assert found[0].items() <= found[1].items()


def test_a_misspelt_agent_is_refused(read):
    with pytest.raises(UserError, match="is called oak8"):
        read(table().replace("Agent", "oak7"), agent="oak8")


def test_equal_times_keep_the_files_order_and_breaks_inside_quotes_are_text(read):
    assert read('chat,role,time,text\n1,user,10:00,"z\rb"\n1,agent,10:00,"a\r\nc"\n1,user,10:00, \n') == [
        ["u:z\rb", "a:a\r\nc"]
    ]


def test_threads_join_siblings_and_survive_blank_and_missing_parents(read):
    rows = [
        "3,shop,False,10:02,2/2,1.0",
        "2,shop,False,10:01,1/2,1.0",
        "1,ann,True,10:00,help,",
        "4,ann,True,10:03,,2.0",
        "5,ann,True,09:59,thanks,4.0",
        "9,bob,True,11:00,orphan,8.0",
        "9,bob,True,11:00,orphan,8.0",
    ]
    assert read(LINKED + "\n".join(rows)) == [["u:help", "a:1/2", "a:2/2", "u:thanks"], ["u:orphan"]]


def test_a_shared_opening_counts_once_and_stays_in_one_split(read, tmp_path):
    rows = ["1,shop,False,,We are back.,"]
    rows += [f"{n},c{n},True,,problem {n},1\n{n + 100},shop,False,,answer {n},{n}" for n in range(2, 42)]
    assert read(LINKED + "\n".join(rows))[1] == ["a:We are back.", "u:problem 3", "a:answer 3"]
    from typer.testing import CliRunner

    from offrl.cli.app import app

    (tmp_path / "b.jsonl").write_text(CliRunner().invoke(app, ["convert", str(tmp_path / "a.csv")]).stdout)
    for name in ("a.csv", "b.jsonl"):
        found = list(Splitter(Data(path=str(tmp_path / name), dev_share=0.3, test_share=0.3), Cleaning()))
        assert (len(found), len({split for split, _ in found})) == (40, 1)
        assert sum(len(dialogue.agent_turns) for _, dialogue in found) == 41
