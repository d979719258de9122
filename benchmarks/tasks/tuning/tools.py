"""The tools of the tuning half: a shop, some files, logs, a chat and an office."""

from dataclasses import dataclass, field

from world import Function, World

CUSTOMERS = {"Ada": "C17", "Ben": "C42", "Cleo": "C58", "Dev": "C63"}
LATEST = {"C17": "A310", "C42": "A522", "C58": "A847", "C63": "A961"}
ORDERS = {
    "A310": "item: kettle, city: Lisbon, total: 34",
    "A522": "item: lamp, city: Oslo, total: 79",
    "A847": "item: tent, city: Quito, total: 215",
    "A961": "item: drill, city: Perth, total: 128",
}
FILES = {
    "app.ini": "host = localhost\nport = 8080\ndebug = false\n",
    "notes.txt": "Meeting on Tuesday.\nBring the reciept.\n",
    "version.py": 'NAME = "kite"\nVERSION = "1.4.2"\n',
    "limits.ini": "retries = 3\nworkers = 3\n",
}
# Each log's one line that differs from the others, and its place among 400.
LOGS = {
    "web": (399, "shutdown, exit code 71"),
    "mail": (399, "shutdown, exit code 38"),
    "db": (190, "ERROR disk vol83 is full"),
    "auth": (230, "ERROR user mallory is locked out"),
}
# One-argument tools of an office: what each does, its parameter, and what it returns.
OFFICE = {
    "get_weather": ("Get the weather in a city.", "city", "rain, 12 C"),
    "get_time": ("Get the local time in a city.", "city", "14:05"),
    "get_share_price": ("Get a share's price.", "symbol", "88.20"),
    "get_exchange_rate": ("Get a currency's rate to the euro.", "currency", "1.37"),
    "get_phone": ("Get an employee's phone extension.", "name", "4417"),
    "get_manager": ("Get an employee's manager.", "name", "Ingrid"),
    "get_desk": ("Get an employee's desk.", "name", "D9"),
    "get_leave": ("Get an employee's remaining days of holiday.", "name", "23"),
    "book_room": ("Book a meeting room.", "room", "Booked."),
    "release_room": ("Cancel the booking of a meeting room.", "room", "Released."),
    "get_room_size": ("Get the number of seats in a room.", "room", "14"),
    "open_ticket": ("Open a support ticket.", "title", "Opened T90."),
    "close_ticket": ("Close a support ticket.", "ticket", "Closed."),
    "get_ticket": ("Get a support ticket's status.", "ticket", "open"),
    "restart_server": ("Restart a server.", "server", "Restarted."),
    "stop_server": ("Shut a server down.", "server", "Stopped."),
    "get_uptime": ("Get a server's uptime.", "server", "61 days"),
    "lock_account": ("Lock a user's account.", "user", "Locked."),
    "unlock_account": ("Unlock a user's account.", "user", "Unlocked."),
    "reset_password": ("Reset a user's password.", "user", "Reset."),
    "pay_invoice": ("Pay an invoice.", "invoice", "Paid."),
    "get_invoice": ("Get an invoice's amount.", "invoice", "640"),
    "track_parcel": ("Find where a parcel is.", "parcel", "in Leipzig"),
    "order_supplies": ("Order office supplies.", "item", "Ordered."),
}


@dataclass
class TuningWorld(World):
    files: dict[str, str] = field(default_factory=FILES.copy)

    def tools(self, kit: str) -> list[Function]:
        kits: dict[str, list[Function]] = {
            "records": [self.find_customer, self.latest_order, self.get_order, self.cancel_order],
            "edit": [self.read_file, self.edit_file],
            "large": [self.read_log],
            "skill": [self.post_message],
            "many": self._tools_from(OFFICE, reading=("get_", "track_")),
        }
        return kits[kit]

    def find_customer(self, name: str) -> str:
        """Get a customer's id from their name."""
        return self._look_up("find_customer", CUSTOMERS, name, "customer named")

    def latest_order(self, customer_id: str) -> str:
        """Get the id of a customer's latest order."""
        return self._look_up("latest_order", LATEST, customer_id, "customer with the id")

    def get_order(self, order_id: str) -> str:
        """Get an order's item, city and total."""
        return self._look_up("get_order", ORDERS, order_id, "order with the id")

    def cancel_order(self, order_id: str) -> str:
        """Cancel an order."""
        self._look_up("cancel_order", ORDERS, order_id, "order with the id")
        self.effects.append(f"cancel_order {order_id}")
        return "Cancelled."

    def read_file(self, path: str) -> str:
        """Read a file."""
        return self._look_up("read_file", self.files, path, "file")

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the exact text `old`, which must occur once in the file, with `new`."""
        text = self.read_file(path)
        if (count := text.count(old)) != 1:
            raise ValueError(f"The old text occurs {count} times in {path}.")
        self.files[path] = text.replace(old, new)
        return "Edited."

    def read_log(self, service: str) -> str:
        """Read a service's log."""
        if service not in LOGS:
            raise LookupError(f"There is no service {service}. Choose from: {', '.join(LOGS)}.")
        lines = [f"INFO request {number} was handled without any trouble" for number in range(400)]
        place, lines[place] = LOGS[service]
        return "\n".join(lines)

    def post_message(self, channel: str, text: str) -> str:
        """Post a message to a chat channel."""
        self.effects.append(f"post_message {channel.lstrip('#')} {text}")
        return "Posted."

    def _look_up(self, tool: str, table: dict[str, str], key: str, what: str) -> str:
        if self._fails_now(tool):
            raise ConnectionError("The service is temporarily unavailable.")
        if key not in table:
            raise LookupError(f"There is no {what} {key}.")
        return table[key]
