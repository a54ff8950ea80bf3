"""The web console, in Chromium."""

import json
import shutil

import pytest
from selenium.webdriver import Chrome, ChromeOptions, ChromeService
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

import raftlog

MARKUP = "<img src=x onerror=\"document.title='broken'\">/?#&amp;"


class Browser(Chrome):
    def expect(self, text):
        """Returns all the text of the page that has this in it."""

        def text_with_it(_):
            shown = self.execute_script("return document.body?.innerText ?? ''")
            return shown if text in shown else None

        return WebDriverWait(self, 30, poll_frequency=0.1).until(text_with_it, text)

    def follow(self, label):
        self.get(self.find_element(By.LINK_TEXT, label).get_attribute("href"))

    def fill(self, field, text):
        self.find_element(By.NAME, field).send_keys(text + "\n")


@pytest.fixture(scope="module")
def browser():
    options = ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.accept_insecure_certs = True
    for flag in ["--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server"]:
        options.add_argument(flag)
    with Browser(options, ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


def test_a_record_is_found_and_followed_and_its_markup_stays_text(cluster, browser):
    event = json.dumps({"who": MARKUP, "total": 5})
    cluster.run("append", MARKUP, "--key-field", "who", "--tag", MARKUP, text=event)
    cluster.run("append", MARKUP, text="another")
    browser.get(f"http://{cluster.host}:17601/")
    browser.expect("Where an append's time went")
    browser.follow("Topics")
    browser.follow(MARKUP)
    assert '\n  "total": 5\n' in browser.expect("another")
    browser.fill("key", MARKUP)
    assert "another" not in browser.expect("Records of the key")
    browser.follow("offset 0")
    assert f"key {MARKUP}" in browser.expect("A record of")
    assert not browser.find_elements(By.TAG_NAME, "img")

    browser.follow(MARKUP)
    browser.follow("Live tail")
    cluster.run("append", MARKUP, text="came later")
    browser.expect("came later")


def test_lag_and_dead_letters_are_shown_with_the_command_that_helps(cluster, browser):
    cluster.run("append", "jobs", text="a\nb\nc\n")
    cluster.run("read", "jobs", "--group", "audit", "--count", "1")
    cluster.run("subscription", "create", "jobs", "mailer")
    with raftlog.Client(cluster.addresses(17400)) as client:
        worker = client.worker("jobs", "mailer")

        def reject(_):
            worker.stop()
            raise raftlog.Reject(MARKUP)

        worker.run(reject)
        WebDriverWait(browser, 30).until(lambda _: client.subscription("jobs", "mailer").dead_letters)

    browser.get(f"http://{cluster.host}:17602/groups")
    browser.expect("audit\tjobs\t1\t3\t2\t0")
    browser.follow("Subscriptions")
    browser.follow("mailer")
    assert "raftlog subscription redrive jobs mailer" in browser.expect(f"after attempt 1: {MARKUP}")


def test_a_session_holds_on_every_node_until_it_is_ended(secured, browser):
    secured.run("append", "t", text="private")
    browser.get(f"https://{secured.host}:17600/topics/t")
    browser.fill("token", "not the right token")
    assert "private" not in browser.expect("not one that this node knows")
    browser.fill("token", secured.token)
    browser.expect("private")
    [cookie] = [cookie for cookie in browser.get_cookies() if cookie["name"].startswith("raftlog_session_")]
    assert cookie["httpOnly"] and cookie["secure"] and secured.token not in cookie["value"]

    name, end, signature = cookie["value"].split(".")
    for shown_end, expected in [(int(end) + 1, "Sign in"), (end, "private")]:
        browser.add_cookie(cookie | {"value": f"{name}.{shown_end}.{signature}"})
        browser.get(f"https://{secured.host}:17601/topics/t")
        browser.expect(expected)
    browser.find_element(By.CSS_SELECTOR, "header button").click()
    browser.expect("Where an append's time went")
    browser.get(f"https://{secured.host}:17601/topics/t")
    assert "private" not in browser.expect("Sign in")
