// Requests to the server. The key of `anyq web` ends with that command, and serves every tab. A token lasts longer, so
// only its own tab keeps it.

const CREDENTIAL = "credential";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

function credential() {
  return sessionStorage.getItem(CREDENTIAL) ?? localStorage.getItem(CREDENTIAL);
}

export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const text = String(new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")));
  return text && `?${text}`;
}

async function call(method, path, query = {}, proof = credential()) {
  const headers = proof ? { Authorization: `Bearer ${proof}` } : {};
  const answer = await fetch(path + queryString(query), { method, headers, cache: "no-store" });
  const content = await answer.json();
  if (!answer.ok) throw new Refusal(answer.status, content.error);
  return content;
}

export const get = (path, query) => call("GET", path, query);
export const post = (path, query) => call("POST", path, query);

export async function redeem(code) {
  localStorage.setItem(CREDENTIAL, await call("POST", "key", {}, code));
}

export async function useToken(token) {
  if (!/^[!-~]+$/.test(token)) throw new Refusal(401, "that is not a token");
  await call("GET", "server", {}, token);
  sessionStorage.setItem(CREDENTIAL, token);
}

export function hasToken() {
  return sessionStorage.getItem(CREDENTIAL) !== null;
}

export function forgetToken() {
  sessionStorage.removeItem(CREDENTIAL);
}
