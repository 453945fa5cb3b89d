// Fetches the page again every two seconds, and swaps in its <main>, for as long as that asks for it.
const INTERVAL_MILLISECONDS = 2000;
const TIMEOUT_MILLISECONDS = 15000;

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  if (!fresh) throw new Error("A proxy has answered in the server's place.");

  const shown = document.querySelector("main");
  const isInUse = !getSelection().isCollapsed || shown.matches(":active");
  if (isInUse || fresh.isEqualNode(shown)) return;
  const focusedLink = shown.querySelector("a:focus");
  shown.replaceWith(fresh);
  [...fresh.querySelectorAll("a")].find((link) => link.href === focusedLink?.href)?.focus({ preventScroll: true });
}

async function keepFresh() {
  const notice = document.getElementById("stale");
  while (document.querySelector("main[data-refresh]")) {
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MILLISECONDS));
    if (document.hidden) continue;
    try {
      await refresh();
      notice.hidden = true;
    } catch {
      notice.hidden = false;
    }
  }
}

keepFresh();
