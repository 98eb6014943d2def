// What is shown until the server knows who is asking.

import { useToken } from "./api.js";
import { h, patch } from "./dom.js";
import { heading, prose } from "./parts.js";
import { explanation, isThroughGateway } from "./visit.js";

export function signIn(refusal, onSignedIn) {
  const content = isThroughGateway ? anotherLink(refusal) : tokenForm(refusal, onSignedIn);
  return h("div", { class: "card sign-in" }, heading("Sign in"), content);
}

function anotherLink(refusal) {
  const remedy = "Press Enter in the terminal where `anyq web` runs, and open the link that it prints.";
  return [h("p", null, explanation(refusal)), h("p", null, prose(remedy))];
}

function tokenForm(refusal, onSignedIn) {
  const input = h("input", { id: "token", type: "password", required: true, autocomplete: "off", autofocus: true });
  const verdict = h("p", { role: "alert" }, prose(explanation(refusal)));
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(input.value.trim()).then(onSignedIn, (error) => patch(verdict, prose(explanation(error))));
  };
  const advice =
    "`anyq token create --scope read,modify,cancel --expires 12h` makes one that is enough. Only this tab keeps it.";
  return [
    verdict,
    h("form", { onsubmit }, h("label", { for: "token" }, "Token"), input, h("button", null, "Sign in")),
    h("p", { class: "faint" }, prose(advice)),
  ];
}
