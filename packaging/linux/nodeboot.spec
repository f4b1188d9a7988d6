# The binary is stripped already, and may be for another architecture.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

Name: nodeboot
Version: %{nodeboot_version}
Release: %{revision}
Summary: Turns a plain Linux instance into a Kubernetes node, and keeps it one
License: Apache-2.0
AutoReqProv: no

%description
The package starts nothing: `nodeboot install` sets up and starts the units.

%install
cp -a "%{tree}/." "%{buildroot}"

%post
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl --no-block try-restart nodeboot.service
fi

%preun
if [ "$1" = 0 ]; then
    /usr/libexec/nodeboot/retire-units
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload
fi

%files
/usr/bin/nodeboot
/usr/libexec/nodeboot
/usr/lib/systemd/system/nodeboot*
%dir /usr/share/doc/nodeboot
%license /usr/share/doc/nodeboot/copyright
/usr/share/nodeboot
/usr/share/man/man1/nodeboot*
/usr/share/bash-completion/completions/nodeboot
/usr/share/zsh/site-functions/_nodeboot
/usr/share/fish/vendor_completions.d/nodeboot.fish
