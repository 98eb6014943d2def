"""The web page in a real browser, and `anyq web`."""

import contextlib
import os
import re
import shlex
import socket

import httpx
import pytest
from playwright.sync_api import expect

from tests import testbed
from tests.browser import chromium, tab, web
from tests.clouds import beds
from tests.signin.certificates import certificate
from tests.system.service import ANA, BO, FARM, Service
from tests.system.user import AGENTS, LOCAL, User, pilot_pool
from tests.testbed import wait_until

MARKUP = """<img src=x onerror=alert(1)><script>alert(2)</script>"'&amp;</td><u>"""
INJECTED = "main :is(img, script, u)"
GROUPS = "[groups.physics]\nallocation = { cpus = 1 }\n"
UNTIL = "until [ -e {} ]; do sleep 0.1; done"


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def owner():
    with testbed.shared_folder(os.geteuid()) as folder, contextlib.ExitStack() as stack:
        user = User(folder, LOCAL + GROUPS)
        stack.callback(user.leave)
        user.web = stack.enter_context(web(user, "--no-browser"))
        yield user
        assert "Traceback" not in user.log()


@pytest.fixture(scope="module")
def page(browser, owner):
    with tab(browser) as opened:
        opened.goto(owner.web.link())
        expect(opened.get_by_role("heading", name="Pools")).to_be_visible()
        yield opened


def go(page, path):
    page.goto(f"{page.url.partition('#')[0]}#{path}")


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def test_names_and_live_output_stay_text(owner, page):
    first = f"printf '%s\\n' {shlex.quote(MARKUP)}; printf '\\033[31m1%%\\r100%%\\033[0m\\n\\303'"
    job = owner.sh(f"{first}; {UNTIL.format('more')}; printf '\\251 the end'", "--name", MARKUP)
    go(page, "/jobs")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    output = page.get_by_role("region", name="Output")
    expect(output).to_contain_text("100%")
    owner.write("more", "")
    expect(output).to_contain_text("the end")
    assert output.text_content() == f"{MARKUP}\n100%\né the end"
    expect(row(page, "done")).to_be_visible()
    assert page.locator(INJECTED).count() == 0 and page.title() == f"Jobs / {job} · anyq"
    with pytest.raises(Exception, match="TrustedHTML"), tab_of_the_same_browser(page) as other:
        other.evaluate("document.body.innerHTML = '<u>'")


@contextlib.contextmanager
def tab_of_the_same_browser(page):
    with page.context.new_page() as other:
        other.goto(page.url)
        expect(other.get_by_role("navigation", name="Views")).to_be_visible()
        yield other


def test_of_large_output_only_the_end_is_fetched(owner, page):
    job = owner.sh("seq 1000000; echo oops >&2", "--error", "errors")
    owner.finish(job)
    go(page, f"/jobs/{job}")
    output = page.get_by_role("region", name="Output")
    expect(page.get_by_text(f"Only the end is shown; anyq logs {job} prints all.")).to_be_visible()
    assert output.text_content().endswith("\n1000000\n") and len(output.text_content()) <= 2**17
    page.get_by_role("radio", name="Errors, 5 B").check()
    expect(output).to_have_text("oops")


def test_a_job_is_found_explained_held_released_and_cancelled_by_keyboard(owner, page):
    job = owner.submit("--name", "Needle & 100%", "--cpus", 64, "--", "true")
    owner.submit("--name", "hay", "--", "true")
    go(page, "/groups")
    expect(page.get_by_role("heading", name="Groups")).to_be_visible()
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.keyboard.type("needle & 100%")
    expect(page.locator("tbody tr")).to_have_count(1)
    for key in ("Escape", "j", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".reasons")).to_contain_text("No pool can run it as it is")
    expect(page.locator(".reasons")).to_contain_text(re.compile("here does not fit: .*64"))
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name=f"Release job {job}")).to_be_focused()
    assert owner.json("show", job)["state"] == "held"
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name=f"Hold job {job}")).to_be_focused()
    for key in ("Tab", "Enter", "Escape"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert owner.json("show", job)["state"] == "queued"
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_have_text(f"1 task of job {job} cancelled.")
    assert owner.json("show", job)["state"] == "cancelled"
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("needle & 100%")


def test_the_focus_stays_with_its_job_when_the_list_moves(owner, page):
    job = owner.submit("--hold", "--", "true")
    go(page, "/jobs?state=held")
    page.get_by_role("button", name=f"Cancel job {job}").focus()
    newer = owner.submit("--hold", "--", "true")
    expect(page.get_by_role("button", name=f"Cancel job {newer}")).to_be_visible()
    expect(page.get_by_role("button", name=f"Cancel job {job}")).to_be_focused()


def test_a_million_tasks_come_a_page_at_a_time_and_one_is_released(owner, page):
    job = owner.sh("echo task $ANYQ_TASK_ID; exit 3", "--array", "1-1000000", "--hold")
    go(page, f"/jobs/{job}")
    expect(page.get_by_text("1,000,000 held")).to_be_visible()
    page.get_by_role("button", name="Next").click()
    page.get_by_role("link", name=f"{job}.51", exact=True).click()
    page.get_by_role("button", name=f"Release task {job}.51").click()
    expect(page.get_by_role("region", name="Output")).to_have_text("task 51")
    go(page, f"/jobs/{job}?state=failed")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(row(page, f"{job}.51")).to_contain_text("It exited with status 3.")
    go(page, "/jobs/99999")
    expect(page.get_by_text("There is no job 99999.")).to_be_visible()


def test_a_dag_is_shown_by_its_nodes(owner, page):
    owner.write("step.sub", "executable = /bin/echo\narguments = of $(JOB)\noutput = $(JOB).out\nqueue\n")
    owner.write("two.dag", "JOB <u>one step.sub\nJOB two step.sub\nPARENT <u>one CHILD two\n")
    go(page, f"/jobs/{owner.submit('two.dag')}")
    expect(page.get_by_role("definition").last).to_have_text("2 done")
    row(page, "two").get_by_role("link").first.click()
    expect(page.get_by_role("heading", name="two", exact=True)).to_be_visible()
    expect(page.get_by_role("definition").filter(has_text="<u>one")).to_be_visible()
    expect(page.get_by_role("region", name="Output")).to_have_text("of two")


def test_pools_groups_and_draining_show_what_is_held(owner, page):
    narrow = owner.sh(UNTIL.format("never"), "--cpus", 3, "--group", "physics", "--time", "1h")
    owner.until_running(narrow)
    wide = owner.submit("--whole-node", "--time", "1h", "--group", "physics", "--", "true")
    node = owner.json("nodes")[0]["nodes"][0]
    owner("drain", node, "--at", "2d", "--for", "1h", "--reason", MARKUP)
    go(page, "/draining")
    expect(row(page, "planned")).to_contain_text(MARKUP)
    expect(row(page, "1 of 4").get_by_role("link", name=str(wide), exact=True)).to_be_visible()
    assert page.locator(INJECTED).count() == 0
    go(page, "/groups")
    expect(row(page, "physics")).to_contain_text("3 of 1")
    expect(page.locator("figcaption")).to_contain_text(re.compile(r"borrowed [\d.]*[1-9]"))
    go(page, "/pools")
    expect(page.get_by_role("article")).to_contain_text("1 of 4 cores free")
    expect(page.locator("figcaption")).to_contain_text(re.compile(r"anyq [\d.]*[1-9].*capacity 4"))
    page.get_by_role("link", name="here").click()
    page.locator("summary").click()
    expect(row(page, "3 of 4")).to_contain_text('Pool = "here"')
    owner("cancel", narrow, wide)


def test_dark_mode_follows_the_system_until_one_is_chosen_and_a_phone_needs_no_sideways_scrolling(page):
    def is_dark():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Theme: system").click()
    page.reload()
    expect(page.get_by_role("button", name="Theme: light")).to_be_visible()
    assert not is_dark()
    with tab_of_the_same_browser(page) as phone:
        phone.set_viewport_size({"width": 360, "height": 700})
        for view in ("Groups", "Jobs", "Pilots", "Leases", "Draining", "Pools"):
            phone.get_by_role("navigation", name="Views").get_by_role("link", name=view).click()
            expect(phone.get_by_role("heading", level=1)).to_have_text(view)
            expect(phone.locator("[aria-busy]")).to_have_count(0)
            assert phone.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_link_works_once_and_its_key_only_for_what_the_page_needs(owner):
    with httpx.Client(base_url=owner.web.url, trust_env=False) as http:
        code = {"Authorization": f"Bearer {owner.web.link().partition('=')[2]}"}
        assert http.get("/jobs").status_code == http.get("/jobs", headers=code).status_code == 401
        assert http.post("/key").status_code == 401
        answer = http.post("/key", headers=code)
        key = {"Authorization": f"Bearer {answer.json()}"}
        assert "set-cookie" not in answer.headers and "default-src 'none'" in answer.headers["content-security-policy"]
        assert http.post("/key", headers=code).status_code == 401
        assert http.get("/jobs", headers=key).status_code == 200
        for header in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Host": "rebound.example.org"}):
            assert http.get("/jobs", headers=key | header).status_code == 403
        for path in ("/jobs", "/server/stop", "/invitations", "/jobs/1/actions/retry", "/jobs/1/actions/hold%2f..%2f"):
            assert http.post(path, headers=key).status_code == 404
        for path in ("/server/backups/1", "/static/%2e%2e/__init__.py", "/page/%2e%2e/credentials"):
            assert http.get(path, headers=key).status_code == 404
    port = owner.web.url.rpartition(":")[2]
    assert f"cannot listen on port {port}" in owner("web", "--port", port, status=2).stderr


def test_the_browser_is_given_no_secret_on_its_command_line(owner, browser):
    owner.shim("browser", 'echo "$@" > "$work/opened.part"; mv "$work/opened.part" "$work/opened"')
    with tab(browser) as page:
        with web(owner, env={"BROWSER": "browser"}):
            (address,) = wait_until(lambda: owner.lines("opened"))
            path = address.removeprefix("file://")
            assert os.stat(path).st_mode & 0o077 == 0
            page.goto(address)
            expect(page.get_by_role("article")).to_be_visible()
            assert "code" not in page.url
            wait_until(lambda: not os.path.exists(path))
        expect(page.get_by_role("alert")).to_contain_text("Is “anyq web” still running?")


def test_over_ssh_it_says_how_to_forward_the_port_and_a_spent_link_how_to_get_another(owner, browser):
    with web(owner, env={"SSH_CONNECTION": "127.0.0.1 1 127.0.0.1 22"}) as far, tab(browser) as page:
        page.goto(f"{far.first_link}x")
        expect(page.get_by_role("main")).to_contain_text("That link has been used, or has expired.Press Enter")
        page.goto(far.first_link)
        expect(page.get_by_role("article")).to_be_visible()
    port = far.url.rpartition(":")[2]
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in far.process.said


def test_pilots_and_leases_on_slurm(make_user, slurm, browser):
    user = make_user(pilot_pool("slurm"), slurm)
    lease = int(user("lease", "create", "--cpus", 2, "--time", "10m").stdout)
    user.sh(UNTIL.format("never"), "--lease", lease)
    with web(user) as local, tab(browser) as page:
        page.goto(local.first_link)
        page.get_by_role("link", name="Pilots").click()
        expect(row(page, "working")).to_contain_text(re.compile(r"(small|big)\d1 of [12]"))
        page.get_by_role("link", name="Leases").click()
        expect(row(page, "running")).to_contain_text("2 cores")
        page.get_by_role("link", name="slurm").click()
        expect(page.locator("figcaption")).to_contain_text(re.compile(r"anyq [\d.]*[1-9].*capacity 40"))


def test_a_cloud_shows_its_flavours_leases_and_booting_pilots(make_user, browser):
    with beds.ec2() as cloud:
        user = make_user(AGENTS + cloud.toml(max_instances=4, server_address="anyq.invalid"))  # No VM boots.
        user.env |= cloud.env
        user("lease", "create", "--pool", "cloud", "--flavour", "m5.large", "--name", MARKUP)
        with web(user) as local, tab(browser) as page:
            page.goto(local.first_link)
            page.get_by_role("link", name="Leases").click()
            expect(row(page, "running")).to_contain_text(MARKUP)
            page.get_by_role("link", name="cloud").click()
            expect(row(page, "m5.large").get_by_role("cell").nth(1)).to_have_text("1")
            expect(page.locator("figcaption")).to_contain_text(re.compile(r"anyq [\d.]*[1-9].*capacity 8"))
            user.submit("--pool", "cloud", "--input", user.write("input", ""), "--", "true")
            page.get_by_role("navigation").get_by_role("link", name="Pilots").click()
            pilots = page.get_by_role("table", name="Pilots", exact=True).locator("tbody tr")
            expect(pilots).to_have_text([re.compile(r"cloudi-\w+connecting")])


def test_a_shared_server_shows_each_user_what_is_theirs(sudo, browser):
    with contextlib.ExitStack() as stack:
        site = Service(stack, "", settings=f'administrators = ["{BO}"]')
        with socket.create_server(("127.0.0.1", 0)) as probe:
            listen = f"127.0.0.1:{probe.getsockname()[1]}"
        authority, key = certificate(site.folder, "server")
        site.head += f'https = {{ listen = "{listen}", certificate = "{authority}", key = "{key}" }}\n'
        site.configure(FARM)
        site.start().add_agent()
        job = site.ana.sh("echo for my eyes", "--name", "private")
        held = site.ana.submit("--hold", "--", "true")
        token = site.ana("token", "create", "--scope", "read").stdout.strip()

        with tab(browser, ignore_https_errors=True) as page:
            page.goto(f"https://{listen}/#/jobs/{job}")
            for attempt in (token[:-1], token):
                expect(page.get_by_role("main")).to_contain_text("revoked" if attempt == token else "Sign in with")
                page.get_by_label("Token").fill(attempt)
                page.keyboard.press("Enter")
            expect(page.get_by_role("region", name="Output")).to_have_text("for my eyes")
            go(page, "/jobs")
            page.get_by_role("button", name=f"Release job {held}").click()
            expect(page.get_by_role("status")).to_contain_text("does not have the scope 'modify'")
            afar = {"ANYQ_SERVER": f"https://{listen}", "ANYQ_CA_FILE": str(authority), "ANYQ_TOKEN": token}
            with web(site.ana, env=afar) as remote, tab(browser) as other:
                other.goto(remote.first_link)
                expect(other.locator("#who")).to_have_text(ANA)
            site.ana("token", "revoke", token.split("_")[1])
            expect(page.get_by_label("Token")).to_be_visible()
            assert page.evaluate("sessionStorage.length") == 0

        with web(site.bo) as local, tab(browser) as page:
            page.goto(local.first_link)
            page.get_by_role("link", name="Jobs").click()
            expect(page.get_by_text("No jobs yet")).to_be_visible()
            page.get_by_role("radio", name="All that I oversee").check()
            page.get_by_role("link", name="private").click()
            expect(page.get_by_text("Only its owner may read its output.")).to_be_visible()
        for route in ("output", "output/size"):
            assert site.bo.call("GET", f"/jobs/{job}/{route}?task=0&attempt=1&stream=stdout")[0] == 403
        assert "Traceback" not in site.server.log()
