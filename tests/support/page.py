"""The chat page, as a person uses it."""

from homeserve.access import KeyStore
from homeserve.setup.invitation import RIGHTS
from tests.support.browser import BOX


def link_for(daemon, name):
    key = KeyStore(daemon.state_dir).add(name, RIGHTS)
    return f"{daemon.url.replace('127.0.0.1', BOX)}/chat#key={key}"


def send(tab, text):
    tab.wait_for("!document.getElementById('welcome').hidden || document.querySelector('article') !== null")
    tab.click("Message", "textbox")
    tab.type(text)
    tab.click("Send")
    tab.wait_for("document.getElementById('message').value === ''")


def wait_for_reply(tab):
    """Gives the last reply as it is shown, once it has ended."""
    tab.wait_for("!document.body.matches('.writing') && document.querySelector('.retry') !== null")
    return tab.text(".reply:last-child .markdown")


def ask(tab, text):
    send(tab, text)
    return wait_for_reply(tab)
