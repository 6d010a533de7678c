<?xml version="1.0" encoding="utf-8"?>
<DiagnosticTests>
  <DiagnosticTest Name="Fan firmware" Alias="FanFirmware" Company="Lab" Suite="Cooling"
                  Description="All fans run the same firmware.">
    <Parameters>
      <Parameter Name="Bay" Type="String" DefaultValue="Rear" UseOnlyInStep="RunStep" />
      <Parameter Name="Firmware" Type="String" UseOnlyInStep="PostStep" />
    </Parameters>
    <RunStep Command="\\files\tools\fans\firmware.cmd" />
    <AutoGenerateResult TestType="Comparison" ExpectedValue="Firmware" />
  </DiagnosticTest>
  <DiagnosticTest Name="Fan speeds" Alias="FanSpeeds" Company="Lab" Suite="Cooling">
    <RunStep Command="\\files\tools\fans\speeds.cmd" ResultXml="True" />
    <PostStep Command="powershell.exe">
      <Parameters>
        <Parameter Name="Command" Value="&amp; {\\files\tools\fans\chart.ps1}" Format="-{0} {1}" />
      </Parameters>
    </PostStep>
  </DiagnosticTest>
</DiagnosticTests>
